"""A trial load of a stranger's tokenizer, for a process that has to load it itself.

Loading runs the normaliser on the added tokens, so even that can take any time and memory.
"""

from pathlib import Path

from lora_serve.errors import AdapterError
from lora_serve.sandbox.pool import Job, Pool, PoolSettings, pack
from lora_serve.sandbox.worker import ForkServer, LimitError

MAX_LOAD_SECONDS = 30
MAX_TOKENIZER_MEMORY_BYTES = 1 << 30

server = ForkServer("transformers.models.auto.tokenization_auto")
loaders = Pool(
    server,
    PoolSettings(cpu_seconds=MAX_LOAD_SECONDS, memory_bytes=MAX_TOKENIZER_MEMORY_BYTES, max_per_owner=1),
)


def check_tokenizer_cost(folder: Path) -> None:
    """Raise an `AdapterError` if loading the tokenizer goes past a cap. Blocks.

    Any other failure to load is left for the caller's own load to explain.
    """
    job: Job[None] = Job(pack(_load, folder), owner=folder, subject="loading its tokenizer", param="model")
    try:
        loaders.submit(job).result()
    except LimitError as error:
        raise AdapterError(str(error)) from None


def _load(folder: Path) -> None:
    """In a worker."""
    from transformers import AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except MemoryError:
        raise
    except Exception:
        return
    except BaseException as panic:  # from Rust, when a regular expression runs out of memory or retries
        raise AdapterError(f"its tokenizer cannot be loaded: {panic!s:.200}") from None
