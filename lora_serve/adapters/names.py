"""Which texts may become a name, and the answers to one that is not."""

import unicodedata

from lora_serve.adapters.versions import split_version
from lora_serve.errors import ConflictError, RequestError, UnknownModelError


def require_not_base(name: str, base_name: str) -> None:
    if name == base_name:
        raise ConflictError(f"{name!r} is the base model's name", "lora_name")


def require_loadable(name: str, base_name: str) -> None:
    """Refuse a name that no adapter may have."""
    require_not_base(name, base_name)
    categories = set(map(unicodedata.category, name))
    if "Cc" in categories:
        raise RequestError(f"the name {name!r} holds a control character", "lora_name")
    if "Cs" in categories:  # a lone surrogate, which no table could carry
        raise RequestError(f"the name {name!r} is not valid Unicode text", "lora_name")


def require_plain(name: str, base_name: str) -> None:
    """Refuse a new name for a push or a route. It must not hide a version, or a folder's path."""
    require_loadable(name, base_name)
    if split_version(name).prefix:
        raise RequestError(f"the name {name!r} has the form NAME@DIGEST", "lora_name")
    if {"", ".", ".."} & set(name.split("/")):
        raise RequestError(f"the name {name!r} has the form of a path", "lora_name")


def unknown_model(asked: str, param: str) -> UnknownModelError:
    """Make the 404 for the use of a name, the same whether it is missing or another tenant's."""
    return UnknownModelError(f"no model or adapter is named {asked!r}", param)


def unknown_adapter(name: str) -> UnknownModelError:
    """Do as `unknown_model`, for a change to a name."""
    return UnknownModelError(f"no adapter is named {name!r}", "lora_name")
