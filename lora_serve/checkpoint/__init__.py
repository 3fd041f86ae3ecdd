"""The base model as it lies on disk: its shape, its module names and its tensors."""
