"""Reading the keys file: its YAML, its entries, and what must be unique among them."""

import hashlib
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from lora_serve.config import Size
from lora_serve.errors import ConfigError
from lora_serve.serving.tenants.tenant import DEFAULT_MAX_STORED_BYTES, Tenant

MAX_FILE_BYTES = 1 << 20
"""About five thousand tenants, which take a few seconds to parse."""
_MAX_NAME_LENGTH = 128


def hash_key(key: bytes) -> str:
    """Return a key's hash, as the file holds it."""
    return hashlib.sha256(key).hexdigest()


def parse_keys_file(content: bytes, reserved_hashes: Collection[str]) -> dict[str, Tenant]:
    """Return the tenants by the hashes of their keys, none of which may be in `reserved_hashes`.

    An error says where the fault is, but quotes no value: someone may have pasted a key.
    """
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes")
    names: set[str] = set()
    by_hash: dict[str, Tenant] = {}
    for entry in _validate(_load_yaml(content)).tenants:
        if entry.name in names:
            raise ConfigError(f"two tenants are named {entry.name!r}")
        names.add(entry.name)
        tenant = entry.as_tenant()
        for key_hash in entry.key_sha256:
            if key_hash in reserved_hashes:
                raise ConfigError(f"{entry.name!r} has the hash of the API key or the admin key")
            if other := by_hash.get(key_hash):
                raise ConfigError(f"a hash is used twice, by {other.name!r} and {entry.name!r}")
            by_hash[key_hash] = tenant
    return by_hash


def _check_name(name: str) -> str:
    # Parentheses mark the callers that the file does not list, as in "(admin)".
    if re.search(r"^\(|[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        raise ValueError("must hold no control character, and not begin with a parenthesis")
    return name


def _check_hash(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise ValueError("must be the key's SHA-256 in 64 hex digits; see `lora-serve keys new`")
    if text.lower() == hash_key(b""):
        raise ValueError("is the hash of an empty key")
    return text.lower()


def _as_list(value: object) -> object:
    """Accept one item in place of a list, and nothing in place of an empty one."""
    if value is None:
        return []
    if isinstance(value, str) and re.search(r",|\s-\s", value):
        raise ValueError("must be a list, as in [a, b]")
    return [value] if isinstance(value, str) else value


_KeyHash = Annotated[str, AfterValidator(_check_hash)]
_Pattern = Annotated[str, Field(min_length=1)]


class _Entry(BaseModel):
    """One tenant, as the file spells it."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)

    name: Annotated[
        str, Field(min_length=1, max_length=_MAX_NAME_LENGTH), AfterValidator(_check_name)
    ]
    key_sha256: Annotated[list[_KeyHash], BeforeValidator(_as_list)]
    models: Annotated[list[_Pattern], BeforeValidator(_as_list)] = []
    can_push: bool = False
    weight: float = Field(1.0, ge=0.001, le=1_000_000)
    max_concurrent: PositiveInt | None = None
    max_stored_bytes: Size = ByteSize(DEFAULT_MAX_STORED_BYTES)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, fields: object) -> object:
        """Give a setting that is left blank its default."""
        if not isinstance(fields, dict):
            raise ValueError("must be a mapping with a name and a key_sha256")
        return {name: value for name, value in fields.items() if value is not None}

    def as_tenant(self) -> Tenant:
        return Tenant(
            name=self.name,
            patterns=tuple(self.models),
            can_push=self.can_push,
            weight=self.weight,
            max_concurrent=self.max_concurrent,
            max_stored_bytes=int(self.max_stored_bytes),
        )


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: Annotated[list[_Entry], Field(fail_fast=True), BeforeValidator(_as_list)]


def _validate(document: object) -> _File:
    if not isinstance(document, dict):
        raise ConfigError("it must be a mapping with a list under `tenants`")
    try:
        return _File.model_validate(document)
    except ValidationError as error:
        raise ConfigError("; ".join(map(_describe_problem, error.errors()[:3]))) from None


def _describe_problem(problem: Mapping[str, Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step!a:.40}" for step in problem["loc"])
    place = "".join(steps).replace("'", "").removeprefix(".")
    if problem["type"] == "extra_forbidden":
        return f"{place}: no such setting"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}"


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for each field's own type to read, and refuses a repeated key.

    YAML would make a number of the name `007`, a boolean of `no`, and keep only the last `models`.
    """

    def resolve(self, kind: type[yaml.Node], value: str, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        is_guessed = tag.endswith((":bool", ":int", ":float", ":timestamp", ":value"))
        return self.DEFAULT_SCALAR_TAG if is_guessed else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise ConfigError(f"line {key.start_mark.line + 1}: this setting is given twice")
            seen.add(key.value)
        return node


def _load_yaml(content: bytes) -> object:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"line {mark.line + 1}: " if mark else ""
        problem = f"{error.problem}{_hint(error, content)}"
        raise ConfigError(f"{where}this is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"it is not UTF-8 text at byte {error.position}") from None
    except ConfigError:
        raise
    except Exception:  # A tag, as in `!!bool maybe`, runs a constructor that may raise anything.
        raise ConfigError("this is not valid YAML") from None


def _hint(error: yaml.MarkedYAMLError, content: bytes) -> str:
    """Name the causes that YAML's own message leaves a puzzle."""
    if "alias" in f"{error.context} {error.problem}":
        return "; quote a pattern that begins with *"
    if "\N{NO-BREAK SPACE}".encode() in content:
        return "; the file holds a no-break space"
    return ""
