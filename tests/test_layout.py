"""Imports go one way, down the layout in docs/architecture.md."""

import ast
import re

from harness.sandbox import ROOT

PACKAGE = ROOT / "exporter" / "ray_memory_exporter"


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def layout():
    """The parts in the page's first block, top first. The left column names them."""
    block = (ROOT / "docs" / "architecture.md").read_text().split("```")[1]
    left = (line.split("   ")[0] for line in block.splitlines())
    return [name for names in left for name in re.findall(r"(\w+)(?:/|\.py)", names)]


def imports():
    """Each (file, part that it imports from), also inside functions and for types alone."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + each.name for each in node.names):
                    if found := re.match(r"ray_memory_exporter\.([a-z]\w*)", name):
                        yield path, found[1]


def test_the_layout_names_each_part_once():
    parts = {part_of(path) for path in PACKAGE.rglob("*.py")} - {"__init__", "__main__"}
    assert sorted(layout()) == sorted(parts)


def test_each_part_imports_only_those_after_it():
    rank = {name: place for place, name in enumerate(["__main__", *layout()])}
    upward = {
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path, part in imports()
        if rank[part] < rank[part_of(path)]
    }
    assert upward == set()
