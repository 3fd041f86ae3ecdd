"""What is counted and timed: each request for its log line, and all of them for the metrics."""
