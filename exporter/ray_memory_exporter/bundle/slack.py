"""The Slack message, in Alertmanager's template language (the subset that 0.25 has)."""

LISTED = 5

_HELPERS = r"""
{{- /* Alertmanager escapes nothing, so an actor named <!channel> would ping everyone. A zero-width
space disarms a bare @channel. The cut at the end must not leave half an entity. */ -}}
{{ define "raymem.escape" -}}
  {{ . | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;"
       | reReplaceAll "(?i)@(channel|here|everyone)" "@\u200b$1" | reReplaceAll "\\s+" " "
       | printf "%.700s" | reReplaceAll "&[a-z]*$" "" }}
{{- end }}

{{- /* Only a web address may follow a "<": anything else there could be a mention. */ -}}
{{ define "raymem.link" -}}
  {{ if and (match "^https?://[^\\s<>|]+$" (index . 0)) (le (len (index . 0)) 1500) -}}
    {{ " " }}<{{ index . 0 | reReplaceAll "&" "&amp;" }}|{{ index . 1 }}>
  {{- end }}
{{- end -}}

{{ define "raymem.description" -}}
  {{ template "raymem.escape" or .Annotations.description .Annotations.summary
                                 (.Labels.Values | join " ") }}
{{- end }}
""".strip()

_FIELDS = {
    "color": """
{{ if eq .Status "resolved" }}good
{{- else if eq .CommonLabels.severity "critical" }}danger
{{- else if eq .CommonLabels.severity "info" }}#439fe0
{{- else }}warning{{ end }}
""",
    "title": """
[{{ .Status | toUpper }}{{ if gt (len .Alerts.Firing) 1 }}:{{ len .Alerts.Firing }}{{ end }}]
{{- " " }}{{ template "raymem.escape" .CommonLabels.alertname }}
{{- with .GroupLabels.ray_io_cluster }} in {{ template "raymem.escape" . }}{{ end }}
""",
    "title_link": r"""
{{ with (index (or .Alerts.Firing .Alerts) 0).Annotations.dashboard_url -}}
  {{ if match "^https?://[^\\s<>|]+$" . }}{{ . }}{{ end }}
{{- end }}
""",
    # What a phone shows on its lock screen.
    "fallback": """
{{ if eq .Status "resolved" }}Resolved: {{ end -}}
{{ template "raymem.description" index (or .Alerts.Firing .Alerts) 0 }}
""",
    "text": r"""
{{ range $i, $alert := .Alerts.Firing }}{{ if lt $i LISTED -}}
  {{ if $i }}{{ "\n" }}{{ end -}}
  • {{ template "raymem.description" . -}}
  {{ template "raymem.link" stringSlice .Annotations.dashboard_url "Dashboard" -}}
  {{ template "raymem.link" stringSlice .Annotations.runbook_url "Runbook" -}}
{{ end }}{{ end -}}
{{ if gt (len .Alerts.Firing) LISTED -}}
  {{ "\n" }}and {{ len (slice .Alerts.Firing LISTED) }} more
{{- end -}}
{{ range $i, $alert := .Alerts.Resolved }}{{ if lt $i LISTED -}}
  {{ if or $i $.Alerts.Firing }}{{ "\n" }}{{ end -}}
  • Resolved. It last said: {{ template "raymem.description" . -}}
{{ end }}{{ end -}}
{{ if gt (len .Alerts.Resolved) LISTED -}}
  {{ "\n" }}and {{ len (slice .Alerts.Resolved LISTED) }} more resolved
{{- end }}
""".replace("LISTED", str(LISTED)),
}

# Left empty, this list would default to one with `text`, and Slack would set `__main__` in italics.
# Links work without it.
MARKDOWN_FIELDS = ("pretext",)


def template_file() -> str:
    """The text of slack.tmpl."""
    definitions = [
        f'{{{{ define "raymem.slack.{name}" -}}}}\n{body.strip()}\n{{{{- end }}}}'
        for name, body in _FIELDS.items()
    ]
    return "\n\n".join([_HELPERS, *definitions]) + "\n"


def fields() -> dict[str, str]:
    """The fields of a `slack_config`, for an Alertmanager that loads slack.tmpl."""
    return {name: f'{{{{ template "raymem.slack.{name}" . }}}}' for name in _FIELDS}


def inline_fields() -> dict[str, str]:
    """The same fields with no need of a file, as the operator's AlertmanagerConfig takes them."""
    return {
        name: (f'{_HELPERS}\n{{{{- "" -}}}}\n' if "raymem." in body else "") + body.strip()
        for name, body in _FIELDS.items()
    }
