"""Who may call which routes."""

import hashlib
import hmac
import ipaddress
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from pydantic import SecretStr

from lora_serve.api.http.errors import UnauthorizedError
from lora_serve.config import ServerConfig
from lora_serve.errors import ForbiddenError
from lora_serve.serving.tenants.tenant import ADMIN, ANYONE, Tenant

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")


async def _caller(request: Request) -> Tenant:
    return request.scope["tenant"]


Caller = Annotated[Tenant, Depends(_caller)]
"""The type of a route's parameter that gets the caller. `RequestInfo.tenant` is the same one."""


class Access:
    """Checks a request's key, and puts its `tenant` into the scope.

    Each method is a FastAPI dependency, which runs before the body is read.
    """

    def __init__(self, config: ServerConfig) -> None:
        self._api_key = config.api_key
        self._admin_key = config.admin_key
        self._keyless_admin = config.keyless_admin

    async def require_client(self, request: Request) -> None:
        """Accept the API key or the admin key. Without an API key, accept everyone."""
        request.scope["tenant"] = ANYONE
        if not self._api_key:
            return
        # Both are compared, so that the time does not tell which one matched.
        has_api_key = _carries(request, self._api_key)
        has_admin_key = _carries(request, self._admin_key)
        if not has_api_key and not has_admin_key:
            raise UnauthorizedError("send the API key as 'Authorization: Bearer KEY'")

    async def require_admin(self, request: Request) -> None:
        """Accept the admin key or, where keyless administration is on, a local client."""
        if self._admin_key:
            if not _carries(request, self._admin_key):
                raise UnauthorizedError("send the admin key as 'Authorization: Bearer KEY'")
        elif self._keyless_admin:
            await self.require_client(request)
            _refuse_foreign_pages(request)
        else:
            raise ForbiddenError("the admin routes are off; start the server with --admin-key")
        request.scope["tenant"] = ADMIN

    async def require_pusher(self, request: Request) -> None:
        """Accept those who may push, route and unload. The route must check the names."""
        await self.require_admin(request)


def _carries(request: Request, key: SecretStr | None) -> bool:
    if key is None:
        return False
    scheme, _, offered = request.headers.get("authorization", "").partition(" ")
    # Hashes have one length, so the time does not tell the key's.
    offered_hash = hashlib.sha256(offered.strip().encode("latin-1")).digest()
    key_hash = hashlib.sha256(_bytes_of(key)).digest()
    return hmac.compare_digest(offered_hash, key_hash) and scheme.lower() == "bearer"


def _bytes_of(key: SecretStr) -> bytes:
    """Return a key without the newline that ends one read from a file, which no header carries."""
    value = key.get_secret_value()
    return (value.strip() or value).encode()


def _refuse_foreign_pages(request: Request) -> None:
    """Refuse a call that a web page of another site makes from the operator's browser.

    Any page may post to a local port, and may read the reply if its own name points there.
    """
    host = request.headers.get("host", "")
    if not _is_private(host):
        raise ForbiddenError(
            "without --admin-key, the admin routes answer only at an address or a local name"
        )
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != host:
        raise ForbiddenError("a page from another origin cannot call the admin routes")


def _is_private(host: str) -> bool:
    """Return whether no public DNS record can stand behind this Host header."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if "." in name and not name.endswith(_PRIVATE_SUFFIXES):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
