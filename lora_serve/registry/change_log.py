"""The one line that the log has for each change to an adapter."""

import logging
from typing import Literal

from lora_serve.identity import AdapterName, Digest

logger = logging.getLogger(__name__)

Change = Literal[
    "loaded", "pushed", "staged", "unloaded", "routed", "unrouted", "pinned", "unpinned",
    "read", "changed", "removed", "refused", "stale",
]  # fmt: skip


def log_change(
    change: Change, name: AdapterName, digest: Digest | None, **details: str | list[str] | None
) -> None:
    """Log a change, without the details that are empty. The JSON format takes it from `fields`."""
    given = {key: value for key, value in details.items() if value}
    words = [f"digest={digest}"] if digest else []
    words += [f"{key}={value!a}" for key, value in given.items()]
    fields = {"message": "adapter", "change": change, "model": name, "digest": digest, **given}
    level = logging.WARNING if change in ("refused", "stale") else logging.INFO
    logger.log(level, "adapter %a %s", name, " ".join([change, *words]), extra={"fields": fields})
