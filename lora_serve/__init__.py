"""One base model, any number of LoRA adapters."""
