"""Sets up logging in an actor."""

import logging
import sys


def log_to_stderr() -> None:
    """Send our log lines to stderr, which Ray keeps and shows to the application's driver."""
    # Serve replaces `sys.stderr` with a buffered logger.
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("lora_serve")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
