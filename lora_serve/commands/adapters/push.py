"""Uploads the files of a folder that make up an adapter."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from lora_serve.adapters.storage.files import (
    LORA_CONFIG,
    AdapterFiles,
    list_folder,
    no_weights_error,
    read_consistently,
    stamp_files,
)
from lora_serve.commands.adapters.server import Server
from lora_serve.errors import AdapterError, LoraServeError


def push_folder(server: Server, route: str, folder: Path) -> str:
    """PUT a folder's adapter to `route`, and return its digest.

    If a trainer saves into the folder meanwhile, the upload is cut off and starts again.
    """
    return read_consistently(folder, partial(_upload, server, route))


def _upload(server: Server, route: str, files: AdapterFiles) -> str:
    stamps = stamp_files(files.folder)
    names = _names_to_send(files)

    def require_unchanged() -> None:
        if stamp_files(files.folder) != stamps:
            raise AdapterError("its files changed during the upload")

    with ExitStack() as stack:
        total = sum(files.sizes[name] for name in names)
        # With `disable=None`, the bar shows only on a terminal.
        bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None)
        stack.enter_context(bar)
        parts = {}
        for name in names:
            file = _WatchedFile(files.folder / name, bar.update, require_unchanged)
            parts[name] = (name, stack.enter_context(file))
        try:
            return server.call("PUT", route, files=parts)["digest"]
        except LoraServeError:
            require_unchanged()  # a file that has grown breaks the request's declared length
            raise


def _names_to_send(files: AdapterFiles) -> list[str]:
    """Choose what the server would read, which leaves out the optimiser's state."""
    files.check_links()
    weight_names = files.weight_names()
    if not weight_names and LORA_CONFIG in files:
        raise no_weights_error(list_folder(files.folder))
    if not weight_names:
        inner = sorted(files.folder.glob(f"*/{LORA_CONFIG}"))
        hint = f", but its subfolder {inner[-1].parent.name!r} has one" if inner else ""
        raise AdapterError(f"{files.folder} has no {LORA_CONFIG}{hint}")
    names = files.text_names + weight_names
    files.check_sizes(names)
    return names


class _WatchedFile(io.FileIO):
    """Reports each read, and the file's end, which comes before the end of the request."""

    def __init__(
        self, path: Path, on_read: Callable[[int], object], on_end: Callable[[], None]
    ) -> None:
        super().__init__(path)
        self._on_read = on_read
        self._on_end = on_end

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if data:
            self._on_read(len(data))
        else:
            self._on_end()
        return data
