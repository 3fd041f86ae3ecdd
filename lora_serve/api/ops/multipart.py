"""Reads an adapter's files from a multipart body as it arrives, and trusts nothing in it."""

import re
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from lora_serve.adapters import limits
from lora_serve.adapters.storage.files import AdapterFiles, is_adapter_file
from lora_serve.api.http.errors import TooLargeError
from lora_serve.errors import RequestError
from lora_serve.serving.service import FileChunk

MAX_FILES = 64
MAX_BODY_BYTES = limits.WEIGHT_BYTES + (1 << 30)
"""More than all of an adapter's own limits add up to. It bounds what lies outside the parts."""
_MAX_FRAMING_BYTES = 1 << 20
_PLAIN_NAME = re.compile(r"([a-z_]+/)?\w[\w .-]{0,127}", re.ASCII)


async def read_files(request: Request) -> AsyncIterator[FileChunk]:
    """Yield the files of a body in pieces. Each file has at least one, which may be empty."""
    content_type, options = parse_options_header(request.headers.get("content-type"))
    if content_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise RequestError("the body must be multipart/form-data, with one part for each file")
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdecimal() and int(declared_length) > MAX_BODY_BYTES:
        raise TooLargeError(f"an adapter's weights may have at most {limits.WEIGHT_BYTES:,} bytes")

    try:
        parts = _Parts(options[b"boundary"])
        async for data in request.stream():
            for chunk in parts.feed(data):
                yield chunk
    except FormParserError as error:
        raise RequestError(f"the multipart body is malformed: {error}") from None
    if not parts.has_ended:
        raise RequestError("the multipart body ends before its closing boundary")
    if not parts.sizes:
        raise RequestError("the body has no files")


class _Parts:
    """Turns the parser's callbacks into chunks, and holds the files to an adapter's limits."""

    def __init__(self, boundary: bytes) -> None:
        self.sizes: dict[str, int] = {}
        self.has_ended = False
        self._num_body_bytes = 0
        self._chunks: list[FileChunk] = []
        self._name = ""
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": partial(_extend, self._header_name),
                "on_header_value": partial(_extend, self._header_value),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_file,
                "on_part_data": self._add_data,
                "on_end": self._end,
            },
        )

    def feed(self, data: bytes) -> list[FileChunk]:
        """Parse the next bytes of the body, and return what they add to the files."""
        self._num_body_bytes += len(data)
        self._chunks = []
        self._parser.write(data)
        AdapterFiles(Path(), self.sizes).check_sizes(list(self.sizes))
        if self._num_body_bytes - sum(self.sizes.values()) > _MAX_FRAMING_BYTES:
            raise RequestError(f"the body has more than {_MAX_FRAMING_BYTES:,} bytes outside files")
        return self._chunks

    def _end_header(self) -> None:
        self._headers[bytes(self._header_name).lower()] = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_file(self) -> None:
        name = _file_name(self._headers.get(b"content-disposition"))
        self._headers = {}
        if name in self.sizes:
            raise RequestError(f"{name} is sent twice")
        if len(self.sizes) == MAX_FILES:
            raise RequestError(f"an adapter has at most {MAX_FILES} files")
        self._name = name
        self.sizes[name] = 0
        self._chunks.append(FileChunk(name, b""))

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        self.sizes[self._name] += end - start
        self._chunks.append(FileChunk(self._name, data[start:end]))

    def _end(self) -> None:
        self.has_ended = True


def _extend(text: bytearray, data: bytes, start: int, end: int) -> None:
    text += data[start:end]


def _file_name(disposition: bytes | None) -> str:
    """Return the adapter's file that a part is, by its `filename` or by its `name`.

    Clients differ in which of the two they let a user set, and fill the other with a default.
    """
    _, options = parse_options_header(disposition)
    given = [options[key].decode("latin-1") for key in (b"filename", b"name") if key in options]
    names = {name for name in given if _PLAIN_NAME.fullmatch(name) and is_adapter_file(name)}
    if len(names) > 1:
        raise RequestError(f"one part is named both {given[0]} and {given[1]}")
    if not names:
        shown = given[0] if given else ""
        raise RequestError(
            f"{shown!a:.200} is not one of an adapter's files, such as adapter_config.json "
            "and adapter_model.safetensors"
        )
    return names.pop()
