"""The workers that load strangers' tokenizers.

Loading runs the normaliser on the added tokens, so even that can take any time and memory.
"""

from lora_serve.sandbox.pool import Pool, PoolSettings
from lora_serve.sandbox.worker import ForkServer

MAX_LOAD_SECONDS = 30
MAX_TOKENIZER_MEMORY_BYTES = 1 << 30

server = ForkServer("transformers.models.auto.tokenization_auto")
loaders = Pool(
    server,
    PoolSettings(
        cpu_seconds=MAX_LOAD_SECONDS, memory_bytes=MAX_TOKENIZER_MEMORY_BYTES, max_per_owner=1
    ),
)
