"""YAML as people write it, with repeated keys and runaway documents refused."""

import re
from pathlib import Path
from typing import Any

import webencodings
import yaml

from upsnet.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_ALIASES = 64
MAX_VALUES = 100_000  # with aliases expanded


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key `{key.value}` is repeated; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads `1e-3` as text, `010` as eight, `1:30` as ninety and `2024-01-01` as a date. None of them is meant so.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in rules if not tag.endswith((":int", ":float", ":timestamp", ":value"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?(0|[1-9]\d{0,18})$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"),
    list("-+.0123456789"),
)


def _check_limits(text: str) -> None:
    """Refuse a document that is too deep or too large. It walks the parser's events, so it expands no alias."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    values = aliases = 0
    for event in yaml.parse(text, _Loader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            values += sizes.get(event.anchor, 0)
        if len(open_collections) > MAX_DEPTH or aliases > MAX_ALIASES or values > MAX_VALUES:
            problem = f"past the limit of {MAX_DEPTH} levels, {MAX_ALIASES} aliases or {MAX_VALUES:,} values"
            raise yaml.MarkedYAMLError(problem=f"{problem}; write the keys out plainly", problem_mark=event.start_mark)  # type: ignore[arg-type]


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML text. Raise an `InputError` that names `source` if that fails."""
    # Text copied from a web page has no-break spaces in its indents and after its colons.
    text = re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda spaces: spaces[0].replace("\xa0", " "), text)
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{source}{line}: cannot be read as YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three come from `!!tags`
        raise InputError(f"{source}: cannot be read as YAML: {error}. Write plain `key: value` lines.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file that holds a mapping."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path}: over 1 MB, which no config is. Give an experiment's YAML file.")
        text = webencodings.decode(raw, "utf-8", "strict")[0]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
    document = parse_yaml(text, str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path}: holds no keys. Write `key: value` lines, starting with one like `base: small`.")
    return document
