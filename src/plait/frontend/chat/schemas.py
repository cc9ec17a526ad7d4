"""What plait itself reads from a JSON Schema. Anything malformed counts as unconstrained."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait.errors import RequestError

Schema = Mapping[str, Any]

MAX_SCHEMA_DEPTH = 64
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def nests_deeper(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True


def check_schema(schema: object, param: str) -> None:
    if not isinstance(schema, Mapping):
        raise RequestError(f"A schema in {param} must be a JSON object.", param)
    if nests_deeper(schema, MAX_SCHEMA_DEPTH):
        raise RequestError(f"A schema in {param} nests more than {MAX_SCHEMA_DEPTH} deep.", param)


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "")


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """`schema`, and everything that it refers to or offers as a choice, each once."""
    waiting, seen = [schema], set()
    while waiting:
        one = waiting.pop()
        if not isinstance(one, Mapping) or id(one) in seen:
            continue
        seen.add(id(one))
        yield one
        waiting.append(_referred(one.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += listed(one.get(keyword))


def types_of(schema: object, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    found: set[str] = set()
    for one in branches(schema, root):
        named = one.get("type")
        found.update(name for name in (named, *listed(named)) if isinstance(name, str))
        values = [one["const"]] if "const" in one else listed(one.get("enum"))
        found.update(map(type_name, values))
    return found | {"integer"} if "number" in found else found


def properties_of(root: Schema) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for one in branches(root, root):
        if isinstance(own := one.get("properties"), Mapping):
            found = dict(own) | found
    return found


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still resolve."""
    if not isinstance(schema, Mapping):
        return {"allOf": [schema]}
    moved = _rebased(schema)
    return moved if moved == schema else {**moved, "$defs": {"root": _rebased(root)}}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(one) for one in value]
    if not isinstance(value, Mapping):
        return value
    moved = {key: _rebased(one) for key, one in value.items() if key not in ("$id", "$schema")}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def _referred(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: object = root
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found
