"""Text to tokens and back: tokenizers, chat templates, detokenisation, stops and tool calls."""
