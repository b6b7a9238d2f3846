"""Pieces of the alerts' descriptions, in Prometheus's template language.

Whatever can change while an alert fires (the largest holder, a pod's name) is looked up here, by
`query`, and is no label: a new label value would be a new alert. Every lookup may find nothing.
Label values reach a query only through `%q`, so a class name with quotes in it stays a string.
"""

import re

from ray_memory_exporter.rules.promql import duration, over

# Templates have no arithmetic, so these two have Prometheus divide.
_DEFINITIONS = {
    "size": (
        '{{- define "size" }}{{ $gib := printf "%f / 2^30" . | query | first | value -}}',
        '{{- if ge $gib 10.0 }}{{ printf "%.0f" $gib }} GiB',
        '{{- else if ge $gib 1.0 }}{{ printf "%.1f" $gib }} GiB',
        '{{- else }}{{ printf "%f / 2^20" . | query | first | value | printf "%.0f" }} MiB',
        "{{- end }}{{ end -}}",
    ),
    "time": (
        '{{- define "time" }}{{ if lt . 60.0 }}under a minute',
        '{{- else if lt . 5400.0 }}about {{ printf "%f / 60" . | query | first | value'
        ' | printf "%.0f" }} min',
        '{{- else }}about {{ printf "%f / 3600" . | query | first | value | printf "%.0f" }} h',
        "{{- end }}{{ end -}}",
    ),
    "process": (
        '{{- define "process" }}{{ .group }} (pid {{ .pid }}',
        '{{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end -}}',
    ),
}

# Variables that hold the label matchers for the alert's target, scope, group and so on.
_TARGET = ("job", "instance")
_GROUP = (*_TARGET, "scope", "ray_session", "role", "group")
_MATCHERS = {
    "$target": _TARGET,
    "$scope": (*_TARGET, "scope"),
    "$group": _GROUP,
    "$process": (*_GROUP, "pid", "actor_id"),
    "$process_on_gpu": (*_GROUP, "pid", "actor_id", "uuid"),
    "$disk": (*_TARGET, "device"),
    "$gpu": (*_TARGET, "gpu", "uuid"),
    "$collector": (*_TARGET, "collector"),
}

SIZE = '{{ template "size" (. | first | value) }}'
TIME_LEFT = '{{ template "time" $value }}'
PERCENT = '{{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}%'
THIS_PROCESS = '{{ template "process" $labels }}'
FOUND_PROCESS = '{{ template "process" (. | first).Labels }}'


def lookup(query: str, found: str, otherwise: str = "") -> str:
    """`found`, with the query's result as its dot. Each `{$name}` in the query is a selector."""
    names = [part.split("}")[0] for part in query.split("{$")[1:]]
    for name in names:
        query = query.replace(f"{{${name}}}", "{%s}")
    arguments = " ".join(f"${name}" for name in names)
    alternative = f"{{{{ else }}}}{otherwise}" if otherwise else ""
    return f"{{{{ with printf `{query}` {arguments} | query }}}}{found}{alternative}{{{{ end }}}}"


def addition(query: str, found: str) -> str:
    """A lookup that leaves no space behind when it finds nothing."""
    return "{{-" + lookup(query, found).removeprefix("{{")


def sentence(query: str, found: str) -> str:
    """More text after a space, only if the query finds something."""
    return addition(query, f" {found}")


def words(seconds: float) -> str:
    """A window's length, for a sentence: `5 min`, `2 h`."""
    return re.sub(r"(\d)([hms])", r"\1 \2", duration(seconds)).replace("m", "min")


def describe(*text: str) -> list[str]:
    """The lines of a description, after the definitions and variables that they use."""
    whole = " ".join(text)
    head: list[str] = []
    for name, definition in _DEFINITIONS.items():
        if f'template "{name}"' in whole:
            head += definition
    for variable, labels in _MATCHERS.items():
        if f" {variable} " in whole:
            matchers = ",".join(f"{label}=%q" for label in labels)
            values = " ".join(f"$labels.{label}" for label in labels)
            head.append(f'{{{{- {variable} := printf "{matchers}" {values} -}}}}')
    return [*head, *text]


def place(gap: float) -> str:
    """Where an alert with a scope is: the Ray pod, else the host name, else the target."""
    return lookup(
        over("last", "raymem_scope_info{$scope}", gap),
        "{{ with (. | first).Labels }}{{ if .ray_pod }}pod {{ with .ray_namespace }}{{ . }}/"
        "{{ end }}{{ .ray_pod }}{{ else }}{{ or .hostname .instance }}"
        '{{ if not (match "^(host|container)$" .scope) }} ({{ .scope }}){{ end }}'
        "{{ end }}{{ end }}",
        "{{ $labels.instance }}",
    )


def machine(gap: float) -> str:
    """Where an alert without a scope is: disks and GPUs belong to the machine."""
    return lookup(
        over("last", "raymem_scope_info{$target}", gap),
        "{{ with (. | first).Labels }}{{ or .hostname .instance }}{{ end }}",
        "{{ $labels.instance }}",
    )
