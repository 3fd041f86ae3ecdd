"""Who may call which routes."""

import ipaddress
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request

from lora_serve.api.http.errors import UnauthorizedError
from lora_serve.config import ServerConfig
from lora_serve.errors import ForbiddenError
from lora_serve.serving.tenants.directory import TenantDirectory, hash_of_setting
from lora_serve.serving.tenants.keys_file import hash_key
from lora_serve.serving.tenants.tenant import ADMIN, ANYONE, Tenant
from lora_serve.tenancy import current_tenant

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")


async def _caller(request: Request) -> Tenant:
    return request.scope["tenant"]


Caller = Annotated[Tenant, Depends(_caller)]
"""The type of a route's parameter that gets the caller. `RequestInfo.tenant` is the same one."""


class Access:
    """Checks a request's key, and puts its `tenant` into the scope.

    Each method is a FastAPI dependency, which runs before the body is read.
    """

    def __init__(self, config: ServerConfig, tenants: TenantDirectory | None) -> None:
        self._api_key_hash = config.api_key and hash_of_setting(config.api_key)
        self._admin_key_hash = config.admin_key and hash_of_setting(config.admin_key)
        self._keyless_admin = config.keyless_admin
        self._tenants = tenants

    async def require_client(self, request: Request) -> None:
        """Accept any of the server's keys. Without an API key or a keys file, accept everyone."""
        offered = _offered_key_hash(request)
        if self._tenants:
            tenant = self._tenants.find(offered)
        else:
            has_key = offered in (self._api_key_hash, self._admin_key_hash)
            tenant = ANYONE if has_key or not self._api_key_hash else None
        if tenant is None:
            raise UnauthorizedError("send the API key as 'Authorization: Bearer KEY'")
        _let_in(request, tenant)

    async def require_admin(self, request: Request) -> None:
        """Accept the admin key or, where keyless administration is on, a local client."""
        if self._admin_key_hash:
            if _offered_key_hash(request) != self._admin_key_hash:
                raise UnauthorizedError("send the admin key as 'Authorization: Bearer KEY'")
        elif self._keyless_admin:
            await self.require_client(request)
            _refuse_foreign_pages(request)
        else:
            raise ForbiddenError("the admin routes are off; start the server with --admin-key")
        _let_in(request, ADMIN)

    async def require_pusher(self, request: Request) -> None:
        """Accept the admin, and the tenants with `can_push`. The route must check the names."""
        if self._tenants is None:
            await self.require_admin(request)
            return
        await self.require_client(request)
        if not request.scope["tenant"].can_push:
            raise ForbiddenError("this key may not change adapters")

    async def require_scraper(self, request: Request) -> None:
        """Accept everyone, or with tenants only the admin: the metrics name all of them."""
        if self._tenants:
            await self.require_admin(request)


def _let_in(request: Request, tenant: Tenant) -> None:
    request.scope["tenant"] = tenant
    current_tenant.set(tenant.name)


def _offered_key_hash(request: Request) -> str:
    """Return the hash of the request's key, or "" if it has none.

    Keys are compared by their hashes, so the time of a comparison tells nothing of a key.
    """
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        key = request.headers.get("x-api-key", "")  # Anthropic's header.
    key = key.strip(" \t")
    return hash_key(key.encode("latin-1")) if key else ""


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
