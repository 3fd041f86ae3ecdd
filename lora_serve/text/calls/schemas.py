"""What the syntaxes that are not JSON need to know of a function's schema.

A schema is a client's, and may have any shape. A syntax spells the plain parts of it in its own
way, and leaves each other part to llguidance, as JSON. So a grammar never allows more than the
schema does.
"""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from lora_serve.errors import RequestError
from lora_serve.text.grammar import Rules, json_text
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import Function

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_DEFINITIONS = ("$defs", "definitions")
_NOT_CONSTRAINTS = {*_DEFINITIONS, "$schema", "default", "description", "examples", "title"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_DEFINITION_REFERENCE = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")
_PLAIN_KEY = re.compile(r"[\w.-]+")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}
_MAX_ALTERNATIVES = 64


class Property(NamedTuple):
    key: str
    schema: Json
    is_required: bool


def arguments_schema(function: Function) -> Json:
    schema = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name} must be of type object", "tools")
    return schema


def parameter_schema(function: Function, key: str) -> Any:
    properties = (function.parameters or {}).get("properties")
    return properties.get(key) if isinstance(properties, Mapping) else None


def type_of(value: object) -> str:
    """Return a value's JSON type. An integer counts as a number."""
    return _TYPE_NAMES.get(type(value), "string")


def possible_types(schema: Any, root: Json) -> set[str]:
    """Return at least every type that a value of the schema can have."""
    types: set[str] = set()
    nodes = [schema]
    for node in islice(nodes, _MAX_ALTERNATIVES):  # it grows on the way
        node = node if isinstance(node, Mapping) else {}
        if "type" in node:
            names = _as_list(node["type"])
            types.update("number" if name == "integer" else str(name) for name in names)
        elif values := _listed_values(node):
            types.update(map(type_of, values))
        else:
            branches = node.get("anyOf") or node.get("oneOf") or _definition(node, root)
            if not branches:
                return set(_TYPE_NAMES.values())
            nodes += _as_list(branches)
    return types if len(nodes) <= _MAX_ALTERNATIVES else set(_TYPE_NAMES.values())


def alternatives(schema: Json, root: Json) -> list[Json]:
    """Split a schema at its references, `anyOf`s and lists of types."""
    found = []
    nodes = [schema]
    for node in islice(nodes, _MAX_ALTERNATIVES):  # it grows on the way
        branches = _branches(node, root)
        if branches and all(isinstance(branch, Mapping) for branch in branches):
            nodes += branches
        else:
            found.append(node)
    return found if len(nodes) <= _MAX_ALTERNATIVES else [schema]


def is_plain(schema: Any, type_name: str) -> bool:
    """Tell whether a schema asks for one type, and for nothing more."""
    is_of_type = isinstance(schema, Mapping) and schema.get("type") == type_name
    return is_of_type and _keywords(schema) == {"type"}


def plain_strings(schema: Json) -> list[str]:
    """Return the strings that a schema lists, if it allows just those."""
    is_listing = _keywords(schema) - {"type"} in ({"enum"}, {"const"})
    if not is_listing or schema.get("type", "string") != "string":
        return []
    values = _listed_values(schema)
    return values if all(isinstance(value, str) for value in values) else []


def plain_items(schema: Json) -> Json | None:
    """Return the schema of an array's items, if it says no more than that."""
    is_array = schema.get("type") == "array" and _keywords(schema) == {"type", "items"}
    return schema["items"] if is_array and isinstance(schema["items"], Mapping) else None


def plain_properties(schema: Json) -> list[Property] | None:
    """Return an object's properties, if the schema says no more than which there are."""
    if schema.get("type") != "object" or not _keywords(schema) <= _OBJECT_KEYWORDS:
        return None
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        return None
    allows_others = schema.get("additionalProperties", not properties) is not False
    required_keys = set(map(str, required))
    if allows_others or not required_keys <= properties.keys():
        return None
    if not all(_PLAIN_KEY.fullmatch(k) and isinstance(v, Mapping) for k, v in properties.items()):
        return None
    return [Property(key, value, key in required_keys) for key, value in properties.items()]


def can_be_split(root: Json) -> bool:
    """Tell whether a schema's parts mean the same outside it, given its definitions."""
    references = re.findall(r'"\$ref": "([^"]*)', json_text(root))
    return all(map(_DEFINITION_REFERENCE.fullmatch, references))


def json_part(rules: Rules, schema: Json, root: Json) -> str:
    """Return the rule of a part of the `root` schema, as JSON."""
    if '"$ref"' in json_text(schema):
        schema = {**schema, **{key: root[key] for key in _DEFINITIONS if key in root}}
    return rules.json(schema)


def _keywords(schema: Json) -> set[str]:
    return schema.keys() - _NOT_CONSTRAINTS


def _branches(schema: Json, root: Json) -> list[Any]:
    keywords = _keywords(schema)
    if keywords == {"$ref"}:
        return [_definition(schema, root)]
    if keywords == {"anyOf"}:
        return _as_list(schema["anyOf"])
    if keywords == {"type"} and isinstance(schema["type"], list):
        return [{"type": name} for name in schema["type"]]
    return []


def _definition(schema: Json, root: Json) -> Any:
    """Return the definition that a schema refers to, or None."""
    reference = _DEFINITION_REFERENCE.fullmatch(str(schema.get("$ref")))
    if not reference or not isinstance(root.get(reference[1]), Mapping):
        return None
    return root[reference[1]].get(reference[2])


def _listed_values(schema: Json) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else []


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
