"""Hashes of a base model's weights and tokenizer, which tell it from others of its shape."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from lora_serve.checkpoint.files import CONFIG, unreadable, weight_names
from lora_serve.checkpoint.processor import read_processor_template
from lora_serve.checkpoint.spec import ModelSpec, Site

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_NUM_HASH_THREADS = 8


class Fingerprint(BaseModel, frozen=True):
    """All of a base model that a stored adapter relies on.

    The fields' names are keys of `registry.json`, so they cannot change.
    """

    weights: str
    """Covers every value, and not how the tensors are named or spread over files."""
    tokenizer: str
    end_tokens: tuple[int, ...]
    stamp: str
    """A hash of the weight files' sizes, inodes and times, which spares reading them again."""

    def difference_from(self, stored: "Fingerprint") -> str | None:
        """Say what keeps this model from serving the adapters that were stored for another."""
        if self.weights != stored.weights:
            return "other weights"
        if self.tokenizer != stored.tokenizer:
            return "another tokenizer or chat template"
        # An adapter is stored without the end tokens that its base had. More of them do no harm.
        if not set(self.end_tokens).issuperset(stored.end_tokens):
            return "other end tokens"
        return None


def take_fingerprint(
    folder: Path, spec: ModelSpec, known: Fingerprint | None = None
) -> Fingerprint:
    """Hash the model in `folder`. The weights' hash is reused from `known` if no file changed."""
    stamp = _stamp_weight_files(folder)
    weights = known.weights if known and known.stamp == stamp else _hash_weights(folder, spec)
    return Fingerprint(
        weights=weights,
        tokenizer=_hash_tokenizer(folder),
        end_tokens=tuple(sorted(spec.eos_token_ids)),
        stamp=stamp,
    )


def _stamp_weight_files(folder: Path) -> str:
    stamp = hashlib.sha256()
    for name in (CONFIG, *weight_names(folder)):
        path = folder / name
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from None
        stamp.update(repr((path, status.st_size, status.st_ino, status.st_ctime_ns)).encode())
    return stamp.hexdigest()


def _hash_weights(folder: Path, spec: ModelSpec) -> str:
    """Hash each site's weight and bias, in the order of the modules' paths, and the constants."""
    # Processes that only read the registry do without torch.
    import torch

    from lora_serve.checkpoint.weights import Checkpoint

    # A mapping of its own, so that the pages that it reads are let go afterwards.
    checkpoint = Checkpoint(folder, spec)

    def hash_site(site: Site) -> bytes:
        if site in spec.constants:
            return hash_tensors(checkpoint.constant(site))
        return hash_tensors(*checkpoint.as_saved(site), checkpoint.bias(site))

    def hash_tensors(*tensors: torch.Tensor | None) -> bytes:
        hashed = hashlib.sha256()
        for tensor in tensors:
            if tensor is not None:
                hashed.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return hashed.digest()

    sites = [site for path in sorted(spec.modules) for site in spec.modules[path].sites]
    sites += sorted(spec.constants, key=spec.key_map.path)
    with ThreadPoolExecutor(_NUM_HASH_THREADS) as threads:
        return hashlib.sha256(b"".join(threads.map(hash_site, sites))).hexdigest()


def _hash_tokenizer(folder: Path) -> str:
    hashed = hashlib.sha256()
    for pattern in _TOKENIZER_FILES:
        for path in sorted(folder.glob(pattern)):
            hashed.update(path.name.encode())
            hashed.update(hashlib.sha256(_without_layout(path)).digest())
    if template := read_processor_template(folder):
        hashed.update(template.encode(errors="replace"))
    return hashed.hexdigest()


def _without_layout(path: Path) -> bytes:
    """Read a file, less the indentation and line endings that an editor or Git may change."""
    data = path.read_bytes()
    if path.suffix == ".json":
        try:
            return json.dumps(json.loads(data), sort_keys=True).encode()
        except ValueError:  # a left-over that the tokenizer does not read
            return data
    return data if path.suffix == ".model" else data.replace(b"\r\n", b"\n")
