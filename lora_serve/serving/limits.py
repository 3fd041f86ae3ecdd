"""The most that one request may hold.

The limits on templates, tokenizers and schemas are beside their code.
"""

MAX_BODY_BYTES = 16 << 20
MAX_JSON_DEPTH = 200
"""Set by pydantic's JSON parser."""
MAX_JSON_NODES = 1 << 19
"""Arrays, objects and strings in a body, keys included. Numbers are cheap, and do not count."""
MAX_FIELDS = 256
MAX_N = 128
MAX_SEQUENCES = 1024
"""Prompts times `n`."""
MAX_PROMPT_LOGPROBS = 4 << 20
"""Echoed prompt tokens, times `n`, times one more than `logprobs`."""
MAX_UNSENT_BYTES = 512 << 20
"""What a request has generated and its client does not have yet, as the server holds it."""
MAX_BYTES_IN_FLIGHT = 256 << 20
"""The prompts, biases and grammars of those of a request's choices that run at once."""
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 65536
MAX_LOGIT_BIASES = 65536
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_NAME_LENGTH = 1024
MAX_TOKENIZE_LENGTH = 2 << 20
"""Characters to /tokenize or count_tokens, and tokens to /detokenize."""
