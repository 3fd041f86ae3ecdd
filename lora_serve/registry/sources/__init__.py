"""Brings adapters into the store: from folders, the Hub, `lora_modules` and uploads."""
