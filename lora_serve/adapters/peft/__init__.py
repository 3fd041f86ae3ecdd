"""What PEFT's files mean: the config, the tensors' keys and the tokenizer."""
