"""How much an adapter may ask of the server. `sandbox/` caps its tokenizer and its templates."""

WEIGHT_BYTES = 8 << 30
"""All the weight files of one adapter."""
CONFIG_BYTES = 4 << 20
TOKENIZER_BYTES = 64 << 20
"""Each tokenizer file, and the named chat templates together."""
NAMED_TEMPLATES = 16
RANK = 1024
LABELS = 4096
LABEL_BYTES = 64 << 10
"""The names of a classifier's labels, together. They travel with each of its requests."""
PATTERN_SECONDS = 1.0
"""Matching all the regular expressions in one config."""
PATTERN_LENGTH = 1 << 16
"""One regular expression, with its counted repeats written out."""
SUM_PARTS = 16
"""The adapters in one weighted sum."""
SUM_SCALE = 1000.0
