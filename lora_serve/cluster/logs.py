"""Where our log lines go, and their two formats."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from lora_serve.cluster import ray_compat
from lora_serve.config import LogFormat

_logger = logging.getLogger("lora_serve")


class JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON, with the facts that `extra={"fields": ...}` gave it."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_to_stderr(log_format: LogFormat) -> None:
    """Send an actor's log lines to stderr, which Ray keeps and shows to the driver."""
    # Serve replaces `sys.stderr` with a buffered logger.
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_formatter(log_format, "%(asctime)s %(levelname)s %(message)s"))
    _logger.handlers = [handler]
    _logger.propagate = False
    _logger.setLevel(logging.INFO)


@contextmanager
def launcher_log(log_format: LogFormat) -> Iterator[None]:
    """Show the launcher's own lines within the block, and have Ray pass on the actors' unchanged.

    Only text on a terminal keeps Ray's coloured prefix. Enter this before Ray is imported.
    """
    settings = dict(ray_compat.EVERY_LOG_LINE_SETTINGS)
    if log_format == "json" or not sys.stderr.isatty():
        settings |= ray_compat.BARE_LOG_LINE_SETTINGS
    for name, value in settings.items():
        os.environ.setdefault(name, value)

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_formatter(log_format, "[lora-serve] %(message)s"))
    earlier_level = _logger.level
    _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(earlier_level)


def _formatter(log_format: LogFormat, text_layout: str) -> logging.Formatter:
    return JsonFormatter() if log_format == "json" else logging.Formatter(text_layout)
