"""YAML in which every scalar stays text, so that a sample named 007 or NO keeps its name."""

from typing import Any

import yaml

from raypipe.errors import InputError

MAX_VALUES = 200_000
MAX_DEPTH = 20


def parse_yaml(text: str, name: str) -> Any:
    """Return dictionaries, lists, strings and None. Aliases count towards the limits."""
    count = 0

    def too_large() -> InputError:
        return InputError(
            f"{name}: past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels, with aliases "
            "written out. Move long lists to files of their own."
        )

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise too_large()
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = key_node.value, build(value_node, depth + 1)
            if not isinstance(key, str) or key in own:
                raise InputError(
                    f"{name}: the key on line {key_node.start_mark.line + 1} is repeated or is "
                    "not a name. Give each key once."
                )
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own

    try:
        root = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.SafeLoader)
    except RecursionError:
        raise too_large() from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{name}: not valid YAML{line} ({error.problem}). Indent with spaces, not tabs, and "
            "put quotes around a value that holds a colon or a bracket."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{name}: not valid YAML, as it holds control characters.") from None
    return None if root is None else build(root, 0)
