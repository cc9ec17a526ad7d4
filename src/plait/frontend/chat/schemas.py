"""What plait itself reads from a JSON Schema. Anything malformed counts as unconstrained."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait.errors import RequestError

Schema = Mapping[str, Any]

MAX_SCHEMA_DEPTH = 64
_NOT_COPIED = ("$id", "$schema", "$defs")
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


def branches(schema: object, root: Schema, *, choices: bool = True) -> Iterator[Schema]:
    """`schema`, and everything that it refers to or, with `choices`, offers as one, each once."""
    waiting, seen = [schema], set()
    while waiting:
        one = waiting.pop()
        if not isinstance(one, Mapping) or id(one) in seen:
            continue
        seen.add(id(one))
        yield one
        waiting.append(_referred(one.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf") if choices else ("allOf",):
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


def required_of(root: Schema) -> list[str]:
    tops = branches(root, root, choices=False)
    return list(dict.fromkeys(str(key) for top in tops for key in listed(top.get("required"))))


def outline(root: Schema) -> Schema:
    """Only the names of an object's properties, their types, and which are required."""
    known = set(_TYPE_NAMES.values())
    types = {key: sorted(types_of(one, root) & known) for key, one in properties_of(root).items()}
    properties = {key: {"type": own} if own else {} for key, own in types.items()}
    return {"properties": properties, "required": required_of(root)}


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with a copy of each part that it refers to."""
    references: dict[str, int] = {}

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(one) for one in value]
        if not isinstance(value, Mapping):
            return value
        own = {key: moved(one) for key, one in value.items() if key not in _NOT_COPIED}
        if _referred(reference := own.get("$ref"), root) is not None:
            own["$ref"] = f"#/$defs/{references.setdefault(str(reference), len(references))}"
        return own

    top = moved(schema) if isinstance(schema, Mapping) else {"allOf": [schema]}
    parts: list[Any] = []
    while len(parts) < len(references):
        parts += [moved(_referred(one, root)) for one in list(references)[len(parts) :]]
    return top | {"$defs": {str(at): part for at, part in enumerate(parts)}}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _referred(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: object = root
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found
