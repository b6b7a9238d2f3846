"""YAML files that people write: reading one, and naming a mistake in it in one line."""

import difflib
from collections.abc import Collection
from typing import Any

import yaml

from ray_memory_exporter.support.errors import UserError


class _StrictLoader(yaml.SafeLoader):
    """Refuses two things that YAML lets pass in silence: a repeated key, and a pasted space."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        if "\xa0" in (text := super().construct_scalar(node)):
            problem = "a no-break space, as web pages have; retype the spaces on this line"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return text


def read_yaml(path: str) -> Any:
    """A YAML file in UTF-8, or in UTF-16 as PowerShell saves it."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        documents = [each for each in yaml.load_all(content, _StrictLoader) if each is not None]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        elif "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise UserError(f"{path}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path}: not UTF-8 text at byte {error.position}; save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    if len(documents) > 1:
        raise UserError(f"{path}: holds {len(documents)} YAML documents; it must hold one")
    return documents[0] if documents else {}


def unknown_key(key: object, where: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(key), known, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"known keys: {', '.join(known)}"
    return f"unknown key {key!r} in {where}; {hint}"
