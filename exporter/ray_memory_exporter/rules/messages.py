"""Pieces of the alerts' descriptions, in Prometheus's template language.

Whatever can change while an alert fires (the largest holder, a pod's name) is looked up here, by
`query`, and is no label: a new label value would be a new alert. Every lookup may find nothing.
Label values reach a query only through `%q`, so a class name with quotes in it stays a string.
"""

import re
from collections.abc import Sequence

from ray_memory_exporter.rules.promql import arriving_as, duration, over


def _divided(by: str, digits: int) -> str:
    """Templates have no arithmetic, so Prometheus divides."""
    return f'{{{{ printf "%f / {by}" . | query | first | value | printf "%.{digits}f" }}}}'


_DEFINITIONS = {
    "size": (
        f"{{{{ if ge . {10 * 2**30}.0 }}}}{_divided('2^30', 0)} GiB",
        f"{{{{- else if ge . {2**30}.0 }}}}{_divided('2^30', 1)} GiB",
        f"{{{{- else }}}}{_divided('2^20', 0)} MiB{{{{ end }}}}",
    ),
    # The same steps as `notices.wording.time_left`, so that every view gives one figure.
    "time": (
        "{{ if lt . 60.0 }}under a minute",
        '{{- else if lt . 90.0 }}about {{ printf "%.0f" . }} s',
        f"{{{{- else if lt . 5400.0 }}}}about {_divided('60', 0)} min",
        f"{{{{- else if lt . 172800.0 }}}}about {_divided('3600', 1)} h",
        f"{{{{- else }}}}about {_divided('86400', 1)} days{{{{ end }}}}",
    ),
    "holder": (
        "{{ or .exported_group .group }}{{ if .pid }} (pid {{ .pid }}",
        '{{- with .actor_id }}, actor {{ printf "%.8s" . }}...{{ end }}){{ end }}',
    ),
}

SIZE = '{{ template "size" (. | first | value) }}'
TIME_LEFT = '{{ template "time" $value }}'
PERCENT = '{{ printf "100 * %f" $value | query | first | value | printf "%.1f" }}%'
# A process as `Env (pid 1002, actor 3f2a9c01...)`, or a group by its name.
THIS_HOLDER = '{{ template "holder" $labels }}'
FOUND_HOLDER = '{{ template "holder" (. | first).Labels }}'

_VARIABLE = re.compile(r"\$[a-z]+")


def figure(digits: str) -> str:
    """What a lookup found, in a printf format such as `.1f`."""
    return f'{{{{ . | first | value | printf "%{digits}" }}}}'


def lookup(query: str, found: str, otherwise: str = "") -> str:
    """`found`, with the query's result as its dot.

    In the query, `$value` is the alert's value. `$target`, `$scope` and `$this` are the label
    matchers for its target, for its scope, and for exactly what it is about.
    """
    text = _VARIABLE.sub("%v", query)
    arguments = " ".join(_VARIABLE.findall(query))
    alternative = f"{{{{ else }}}}{otherwise}" if otherwise else ""
    return f"{{{{ with printf `{text}` {arguments} | query }}}}{found}{alternative}{{{{ end }}}}"


def addition(query: str, found: str) -> str:
    """A lookup that leaves no space behind when it finds nothing."""
    return "{{-" + lookup(query, found).removeprefix("{{")


def sentence(query: str, found: str) -> str:
    """More text after a space, only if the query finds something."""
    return addition(query, f" {found}")


def fallen(ratio: str, line: str) -> str:
    """An alert on a level outlasts it, and the holders that it names are those of now."""
    return sentence(f"100 * ({ratio} < {line})", f"It has fallen to {figure('.1f')}%.")


def words(seconds: float) -> str:
    """A window's length, for a sentence: `5 min`, `2 h`."""
    return re.sub(r"(\d)([hms])", r"\1 \2", duration(seconds)).replace("m", "min")


def template(text: Sequence[str], labels: Sequence[str]) -> list[str]:
    """The lines of a description, between the variables and the definitions that they use."""
    whole = " ".join(text)
    head: list[str] = []
    tail: list[str] = []
    for variable, own in {"$target": (), "$scope": ("scope",), "$this": labels}.items():
        if f" {variable} " in whole:
            names = ["job", "instance", *arriving_as(own)]
            matchers = ",".join(f"{name}=%q" for name in names)
            values = " ".join(f"$labels.{name}" for name in names)
            head.append(f'{{{{- {variable} := printf "{matchers}" {values} -}}}}')
    for name, body in _DEFINITIONS.items():
        if f'template "{name}"' in whole:
            tail += f'{{{{- define "{name}" -}}}}', *body[:-1], f"{body[-1]}{{{{ end }}}}"
    return [*head, *text, *tail]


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


def _at_kill(series: str, look_back: float) -> str:
    """As of the last scrape that still had the victim or, if that failed, of the one before.

    The exporter learns of a kill up to 5 s late, and a node near its end often misses a scrape.
    """
    last = f"{series} @ $value offset 5s"
    earlier = f"last_over_time({series}[{duration(look_back)}] @ $value)"
    return f"(max_over_time({series}[5s] @ $value) or {last} or {earlier} unless on () {last})"


def largest_holders(before_kill: float = 0) -> list[str]:
    """Sentences on the scope's largest process, and on its largest group where that says more.

    They are among the living or, with `before_kill`, among those that lived at the kill whose time
    is the alert's value.
    """
    process, group = (f"raymem_{of}_memory_bytes{{$scope}}" for of in ("process", "group"))
    start, verb = "The", "is"
    if before_kill:
        process, group = _at_kill(process, before_kill), _at_kill(group, before_kill)
        start, verb = "Before the kill, the", "was"
    return [
        sentence(
            f"topk(1, {process})", f"{start} largest process {verb} {FOUND_HOLDER} with {SIZE}."
        ),
        sentence(
            f"topk(1, {group}) > 1.2 * scalar(max({process}) or vector(0))",
            f"The largest group {verb} {FOUND_HOLDER} with {SIZE}.",
        ),
    ]
