"""The one line that the log has for each request."""

import logging
import re
import time

from starlette.types import Scope

from lora_serve.api.http.errors import CLIENT_LEFT, logger
from lora_serve.serving.metering.record import RequestRecord

_MAX_TEXT_LENGTH = 200
_BARE_WORD = re.compile(r"[\w./@:,+()-]+", re.ASCII)

_Fields = dict[str, str | float]


def log_request(scope: Scope, status: int) -> None:
    """Log a request that has ended. The JSON format takes the same facts from `fields`."""
    method = scope["method"]
    is_poll = method == "GET" and status in (200, CLIENT_LEFT, 503)
    level = logging.DEBUG if is_poll else logging.INFO
    if not logger.isEnabledFor(level):
        return

    record: RequestRecord = scope["record"]
    request_id = scope["request_id"]
    path = scope["path"][:_MAX_TEXT_LENGTH]
    seconds = round(time.monotonic() - record.received_at, 3)
    tenant = scope["tenant"].name if "tenant" in scope else None
    details = _identity(record, tenant) | _work(record)

    fields = {
        "message": "request",
        "id": request_id,
        "method": method,
        "path": path,
        "status": status,
        "seconds": seconds,
        **details,
    }
    pairs = "".join(f" {name}={_as_word(value)}" for name, value in details.items())
    words = request_id, method, path, status, seconds, pairs
    logger.log(level, "%s %s %a %d %.3fs%s", *words, extra={"fields": fields})


def _identity(record: RequestRecord, tenant: str | None) -> _Fields:
    """Return who asked for what, and what answered, as far as the request got."""
    fields = {
        "error": record.error,
        "tenant": tenant,
        "model": record.model,
        "digest": record.digest,
        "replica": ",".join(record.replicas),
    }
    return {name: value[:_MAX_TEXT_LENGTH] for name, value in fields.items() if value}


def _work(record: RequestRecord) -> _Fields:
    """Return the tokens and the times of a request that has reached the replicas."""
    if record.phases is None:
        return {}
    fields: _Fields = {
        "prompt_tokens": record.num_prompt_tokens,
        "cached_tokens": record.num_cached_tokens,
        "output_tokens": record.num_output_tokens,
    }
    for phase, seconds in record.phases._asdict().items():
        fields[f"{phase}_seconds"] = round(seconds, 3)
    return fields


def _as_word(value: str | float) -> str:
    """Quote a client's text unless it is plain, so that it can forge no field and no line."""
    text = str(value)
    return text if _BARE_WORD.fullmatch(text) else ascii(text)
