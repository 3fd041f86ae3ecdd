"""Who holds which page of the pool: KV blocks, cached prefixes and adapters."""
