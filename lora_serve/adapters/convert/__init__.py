"""From a stored adapter to the canonical form, one kind of module to a file, and sums of those."""
