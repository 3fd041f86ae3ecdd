"""The most that one request may hold. Those of a schema are in `text.grammar`."""

MAX_BODY_BYTES = 16 << 20
MAX_JSON_DEPTH = 200
"""Set by pydantic's JSON parser."""
MAX_FIELDS = 256
MAX_N = 128
MAX_SEQUENCES = 1024
"""Prompts times `n`."""
MAX_PROMPT_LOGPROBS = 4 << 20
"""Echoed prompt tokens, times `n`, times one more than `logprobs`."""
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_LOGIT_BIASES = 65536
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_NAME_LENGTH = 1024
MAX_TOKENIZE_LENGTH = 2 << 20
"""Characters to /tokenize, and tokens to /detokenize."""
