"""Where an actor's log lines go."""

import logging
import sys


def log_to_stderr() -> None:
    """Ray keeps an actor's stderr in a file, and shows it to whoever started the application."""
    handler = logging.StreamHandler(
        sys.__stderr__
    )  # Serve replaces sys.stderr with a buffered logger
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("lora_serve")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
