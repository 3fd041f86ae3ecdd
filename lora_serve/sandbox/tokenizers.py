"""The sandbox that loads strangers' tokenizers.

Loading runs the normaliser on the added tokens, so even that can take any time and memory.
"""

from lora_serve.sandbox.process import ForkServer
from lora_serve.sandbox.sandbox import Sandbox, SandboxSettings

MAX_LOAD_SECONDS = 30
MAX_TOKENIZER_MEMORY_BYTES = 1 << 30

server = ForkServer("transformers.models.auto.tokenization_auto")
loaders = Sandbox(
    server,
    SandboxSettings(
        cpu_seconds=MAX_LOAD_SECONDS, memory_bytes=MAX_TOKENIZER_MEMORY_BYTES, max_per_owner=1
    ),
)
