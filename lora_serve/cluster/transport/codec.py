"""Turns messages into MessagePack and back, by their declared types.

Unlike a pickle, a frame can only ever become the type that its reader expects. MessagePack has no
integers past 64 bits, and its strings hold no lone surrogates. So a request, whose seed may be any
integer, never travels this way, and an error's text, which may quote any input, goes as bytes.
"""

from collections import Counter
from typing import Any, NamedTuple, get_origin

import msgspec

from lora_serve import errors
from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.errors import LoraServeError

_ERROR_KINDS: dict[str, type[LoraServeError]] = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, LoraServeError)
}
_ERROR_KINDS[DamagedCopyError.__name__] = DamagedCopyError
"""The kinds that a receiver tells apart. Any other arrives as its nearest base class among them."""


class _EncodedError(NamedTuple):
    kind: str
    message: bytes
    param: str | None


def _to_plain(value: object) -> _EncodedError:
    """Convert what msgspec cannot encode by itself."""
    if not isinstance(value, LoraServeError):
        raise NotImplementedError(f"a message cannot hold a {type(value).__name__}")
    kind = next(base for base in type(value).__mro__ if base in _ERROR_KINDS.values())
    return _EncodedError(kind.__name__, str(value).encode(errors="surrogatepass"), value.param)


def _from_plain(expected: type, value: Any) -> object:
    """Build what msgspec cannot decode by itself."""
    if get_origin(expected) is Counter:
        return Counter(value)
    if expected is not LoraServeError:
        raise NotImplementedError(f"a message cannot hold a {expected}")
    error = msgspec.convert(value, _EncodedError)
    if error.kind not in _ERROR_KINDS:
        raise ValueError(f"{error.kind!r} is no kind of error")
    return _ERROR_KINDS[error.kind](error.message.decode(errors="surrogatepass"), error.param)


encode = msgspec.msgpack.Encoder(enc_hook=_to_plain).encode


def make_decoder(message_type: Any) -> msgspec.msgpack.Decoder:
    """Make a decoder that accepts only `message_type`, which may be a union of tagged structs."""
    return msgspec.msgpack.Decoder(message_type, dec_hook=_from_plain)
