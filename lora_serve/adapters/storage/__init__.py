"""Where adapters' bytes come from, and the store that keeps them by digest."""
