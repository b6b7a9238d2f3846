"""Packs the summary page, with the status page's scripts and style, into one HTML file."""

import base64
import hashlib
import html
import json
import re
from pathlib import Path
from typing import Any

START = '<!doctype html>\n<html lang="en" data-made-by="ray-memory-exporter">'

_PAGE = Path(__file__).with_name("page")
_MODULES = "dom", "format", "chart", "summary"  # Each imports only those before it.
_IMPORT = re.compile(r'^import (?:\* as )?(.+) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:const|function) (\w+))", re.MULTILINE)


def single_file(title: str, plain_text: str, summary: dict[str, Any]) -> str:
    """Returns the page. `plain_text` is what a viewer shows that runs no script."""
    style = _read("style.css") + _read("summary.css")
    script = "const modules = {};\n" + "".join(map(_as_a_function, _MODULES))
    icon = base64.b64encode(_read("icon.svg").encode()).decode()
    # No name can end the element or start a comment in it, since no `<` is left.
    data = json.dumps(summary, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}"
    policy += f"; script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
    return f"""{START}
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{html.escape(title)}</title>
<link rel="icon" href="data:image/svg+xml;base64,{icon}">
<style>{style}</style>
</head>
<body>
<p class="card spaced" id="plain">{html.escape(plain_text, quote=False)}</p>
<script type="application/json" id="summary">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def _read(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")


def _as_a_function(module: str) -> str:
    """An inline script can import nothing, so each module becomes a function that runs at once."""
    source = _IMPORT.sub(r"const \1 = modules.\2;", _read(f"{module}.js"))
    exports = ", ".join(name for _, name in _EXPORT.findall(source))
    body = _EXPORT.sub(r"\1", source)
    return f"modules.{module} = (() => {{\n{body}return {{ {exports} }};\n}})();\n"


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
