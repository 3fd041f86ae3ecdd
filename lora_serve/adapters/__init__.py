"""From adapter files to the canonical form, and the store that keeps them by digest."""
