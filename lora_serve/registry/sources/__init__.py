"""Where adapters come from: folders, the Hub, `lora_modules` and uploads."""
