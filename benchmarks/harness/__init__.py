"""What the benchmark scripts share: the servers, their inputs and the arithmetic of ratios."""
