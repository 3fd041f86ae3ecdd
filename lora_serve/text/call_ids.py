"""The ids of tool calls. Mistral's chat templates accept only nine letters and digits."""

import hashlib
import re
import secrets

_LENGTH = 9
_ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_LENGTH_CHECK = re.compile(r"id\W{0,8}length\s{0,8}!=\s{0,8}9\b")


def new_call_id() -> str:
    return _spell(secrets.token_bytes(_LENGTH))


def needs_short_ids(template: str) -> bool:
    return "length" in template and bool(_LENGTH_CHECK.search(template))


def shorten(call_id: str) -> str:
    """An id that such a template accepts. A call and its result get the same one, in every request."""
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return _spell(hashlib.sha256(call_id.encode()).digest()[:_LENGTH])


def _spell(data: bytes) -> str:
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in data)
