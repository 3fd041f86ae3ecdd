"""Keeps the files of a push in the state directory, from an ingress until they are validated.

    uploads/INGRESS.RANDOM/FILE

The ingress that wrote a folder removes it. If that ingress dies, the controller does.
"""

import asyncio
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Container,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from lora_serve.adapters.storage.filesystem import open_location
from lora_serve.errors import LoraServeError, UnavailableError
from lora_serve.serving.service import FileChunk

logger = logging.getLogger(__name__)

_BATCH_BYTES = 4 << 20
_BATCH_CHUNKS = 1024


class Upload(NamedTuple):
    """The files of one push, once they are all in the state directory."""

    id: str
    sizes: Mapping[str, int]

    def require_whole(self, folder: Path) -> None:
        """Refuse what was read from `folder` unless all the files are still there.

        An ingress that gives up on the controller removes them, and some of an adapter's files may
        be another valid adapter.
        """
        for name, size in self.sizes.items():
            if not os.path.isfile(folder / name) or os.path.getsize(folder / name) != size:
                raise UnavailableError("the upload was removed before it was read; push it again")


class Uploads:
    """A state directory's folder of uploads. Every method but `receive` blocks."""

    def __init__(self, state_dir: str) -> None:
        self._fs, self._root = open_location(f"{state_dir.rstrip('/')}/uploads")
        self._is_local = isinstance(self._fs, LocalFileSystem)

    @asynccontextmanager
    async def receive(
        self, ingress: str, chunks: AsyncIterable[FileChunk]
    ) -> AsyncIterator[Upload]:
        """Write the files of a push as they arrive, and keep them for the length of the block."""
        writer = _UploadWriter(self, f"{ingress}.{uuid.uuid4().hex}")
        # One thread keeps the order, so a push that is cancelled in a write is removed after it.
        thread = ThreadPoolExecutor(1, "upload")
        try:
            async for batch in _in_batches(chunks):
                await asyncio.wrap_future(thread.submit(writer.write, batch))
            yield await asyncio.wrap_future(thread.submit(writer.finish))
        finally:
            discarded = thread.submit(writer.discard)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(discarded))

    def open(self, upload_id: str, name: str) -> IO[bytes]:
        """Open a new file of an upload, to be passed to `put` once it is written.

        For an object store it is a nameless local one. Serve takes in a body as fast as it comes,
        so what a slower store had not taken yet would pile up in memory.
        """
        if not self._is_local:
            return tempfile.TemporaryFile()
        path = Path(self._path(upload_id, name))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("xb")

    def put(self, upload_id: str, name: str, file: IO[bytes]) -> None:
        if not self._is_local:
            file.seek(0)
            with self._fs.open(self._path(upload_id, name), "wb") as remote:
                shutil.copyfileobj(file, remote)
        file.close()

    @contextmanager
    def fetch(self, upload: Upload) -> Iterator[Path]:
        """Provide a local folder with an upload's files, for the length of the block."""
        if self._is_local:
            folder = Path(self._root, upload.id)
            upload.require_whole(folder)
            yield folder
            return
        with tempfile.TemporaryDirectory(prefix="lora-serve-") as scratch:
            with _reporting("read"):
                for name in upload.sizes:
                    Path(scratch, name).parent.mkdir(exist_ok=True)
                    self._fs.get_file(self._path(upload.id, name), os.path.join(scratch, name))
            yield Path(scratch)

    def remove(self, upload_id: str) -> None:
        folder = f"{self._root}/{upload_id}"
        with _reporting("remove"), suppress(FileNotFoundError):
            if self._is_local:
                shutil.rmtree(folder)  # fsspec would take a "[" in the root for a pattern
            else:
                self._fs.rm(folder, recursive=True)

    def remove_abandoned(self, list_living: Callable[[], Container[str]]) -> None:
        """Remove the uploads of the ingresses that have died."""
        paths = []
        with _reporting("list"), suppress(FileNotFoundError):
            paths = self._fs.ls(self._root, detail=False)
        living = list_living()  # only now, so that it has the ingress of every upload above
        for path in paths:
            upload_id = path.rstrip("/").rpartition("/")[2]
            ingress = upload_id.rpartition(".")[0]
            if ingress and ingress not in living:
                self.remove(upload_id)

    def _path(self, upload_id: str, name: str) -> str:
        return f"{self._root}/{upload_id}/{name}"


class _UploadWriter:
    """Writes the files of one push as they arrive. Their names must have been checked."""

    def __init__(self, uploads: Uploads, upload_id: str) -> None:
        self._uploads = uploads
        self._id = upload_id
        self._files: dict[str, IO[bytes]] = {}

    def write(self, chunks: Iterable[FileChunk]) -> None:
        with _reporting("write"):
            for name, data in chunks:
                if name not in self._files:
                    self._files[name] = self._uploads.open(self._id, name)
                self._files[name].write(data)

    def finish(self) -> Upload:
        sizes = {name: file.tell() for name, file in self._files.items()}
        with _reporting("write"):
            for name, file in self._files.items():
                self._uploads.put(self._id, name, file)
        return Upload(self._id, sizes)

    def discard(self) -> None:
        """Remove all that was written, however far the push got."""
        for file in self._files.values():
            with suppress(OSError):  # a full disk refuses what the file had buffered
                file.close()
        try:
            self._uploads.remove(self._id)
        except UnavailableError as error:  # which must not hide how the push ended
            logger.warning("%s; it goes when this ingress does", error)


async def _in_batches(chunks: AsyncIterable[FileChunk]) -> AsyncIterator[list[FileChunk]]:
    """Gather chunks, since each change of thread costs as much as writing 100 KiB does."""
    batch = []
    num_bytes = 0
    async for chunk in chunks:
        batch.append(chunk)
        num_bytes += len(chunk.data)
        if num_bytes >= _BATCH_BYTES or len(batch) >= _BATCH_CHUNKS:
            yield batch
            batch = []
            num_bytes = 0
    yield batch


@contextmanager
def _reporting(verb: str) -> Iterator[None]:
    try:
        yield
    except LoraServeError:
        raise
    except Exception as error:  # each object store's client has its own kinds
        raise UnavailableError(
            f"cannot {verb} an upload in the state directory: {error}"
        ) from error
