"""The tenants of a running server, kept in step with the keys file."""

import asyncio
import logging
from itertools import islice
from typing import NoReturn

from pydantic import SecretStr

from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError
from lora_serve.serving.tenants.keys_file import MAX_FILE_BYTES, hash_key, parse_keys_file
from lora_serve.serving.tenants.overlaps import find_overlaps
from lora_serve.serving.tenants.tenant import ADMIN, API_KEY_HOLDER, Tenant

logger = logging.getLogger(__name__)

REREAD_SECONDS = 2.0
_MAX_LOGGED_OVERLAPS = 10


def hash_of_setting(key: SecretStr) -> str:
    """Hash a key without the newline that ends one read from a file, which no header carries."""
    value = key.get_secret_value()
    return hash_key((value.strip() or value).encode())


class TenantDirectory:
    """Finds the tenant of a key: one in the keys file, or the holder of the API or admin key.

    The constructor raises a `ConfigError` if the file is broken. Later, the last good list stays.
    With `content`, it starts from that in place of the file's.
    """

    def __init__(self, config: ServerConfig, content: bytes | None = None) -> None:
        assert config.keys_file
        self._path = config.keys_file
        holders = (config.api_key, API_KEY_HOLDER), (config.admin_key, ADMIN)
        self._unlisted = {hash_of_setting(key): holder for key, holder in holders if key}
        self._last_complaint = ""
        try:
            self._content = content or self._read()
            self._listed = parse_keys_file(self._content, self._unlisted)
        except ConfigError as error:
            raise ConfigError(f"keys_file {self._path!r}: {error}") from None
        self.last_good_content = self._content

    def find(self, key_hash: str) -> Tenant | None:
        """Look a key up by its hash, so that the time this takes tells nothing of any key."""
        return self._unlisted.get(key_hash) or self._listed.get(key_hash)

    async def follow(self) -> NoReturn:
        """Read the file again and again, until cancelled."""
        await asyncio.to_thread(self._log_tenants)
        while True:
            await asyncio.sleep(REREAD_SECONDS)
            await asyncio.to_thread(self.refresh)

    def refresh(self) -> None:
        """Take in the file if its bytes have changed, and log each new fault once.

        Its time stamp would not do: a mounted secret changes by the swap of a link.
        """
        try:
            content = self._read()
            if content != self._content:
                self._content = content  # A broken file, too, is parsed only once.
                self._listed = parse_keys_file(content, self._unlisted)
                self.last_good_content = content
                self._last_complaint = ""
                self._log_tenants()
        except ConfigError as error:
            if str(error) != self._last_complaint:
                logger.error("the keys file is broken, so the last good list stays: %s", error)
            self._last_complaint = str(error)

    def _read(self) -> bytes:
        try:
            with open(self._path, "rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            self._content = b""  # If it comes back unchanged, the log says that all is well again.
            raise ConfigError(f"it cannot be read: {error.strerror}") from None

    def _log_tenants(self) -> None:
        tenants = set(self._listed.values())
        logger.info("the keys file is in use: tenants=%d keys=%d", len(tenants), len(self._listed))
        for first, second in islice(find_overlaps(tenants), _MAX_LOGGED_OVERLAPS):
            logger.warning(
                "tenants %r and %r share the names that match both %r and %r",
                *(first.tenant, second.tenant, first.pattern, second.pattern),
            )
