"""Bounds the disk that a tenant's uploads take before its quota can be checked."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lora_serve.errors import ForbiddenError, OverloadedError
from lora_serve.serving.service import FileChunk
from lora_serve.serving.tenants.tenant import Tenant

MAX_PUSHES_PER_TENANT = 16
"""Under way at once, on each ingress."""


@dataclass(slots=True)
class _Push:
    tenant: Tenant
    num_bytes: int = 0


class OpenPushes:
    """Counts the pushes under way on one ingress, and their bytes, by tenant."""

    def __init__(self) -> None:
        self._num_pushes: Counter[str] = Counter()
        self._num_bytes: Counter[str] = Counter()

    @contextmanager
    def open(self, tenant: Tenant) -> Iterator[_Push]:
        has_quota = tenant.max_stored_bytes is not None
        if has_quota and self._num_pushes[tenant.name] >= MAX_PUSHES_PER_TENANT:
            raise OverloadedError(f"you have {MAX_PUSHES_PER_TENANT} pushes under way")
        push = _Push(tenant)
        self._num_pushes[tenant.name] += 1
        try:
            yield push
        finally:
            self._num_pushes[tenant.name] -= 1
            self._num_bytes[tenant.name] -= push.num_bytes

    async def metered(
        self, push: _Push, chunks: AsyncIterator[FileChunk]
    ) -> AsyncGenerator[FileChunk, None]:
        """Pass a push's chunks on, for as long as they are within its tenant's bound."""
        name = push.tenant.name
        limit = push.tenant.max_stored_bytes
        async for chunk in chunks:
            push.num_bytes += len(chunk.data)
            self._num_bytes[name] += len(chunk.data)
            if limit is not None and push.num_bytes > limit:
                raise ForbiddenError(
                    f"the files are larger than your max_stored_bytes of {limit:,}"
                )
            if limit is not None and self._num_bytes[name] > limit:
                raise OverloadedError(
                    f"your pushes under way are larger than your max_stored_bytes of {limit:,}"
                )
            yield chunk
