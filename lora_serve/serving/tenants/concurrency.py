"""Each tenant's `max_concurrent`, on one ingress."""

from collections import Counter

from lora_serve.errors import OverloadedError
from lora_serve.serving.tenants.tenant import Tenant


class Reservation:
    """The sequences of one request that still count against its tenant."""

    def __init__(self, open_by_tenant: Counter[str], tenant: str, num_sequences: int) -> None:
        self._open_by_tenant = open_by_tenant
        self._tenant = tenant
        self._num_held = num_sequences
        open_by_tenant[tenant] += num_sequences

    def release(self, num_sequences: int) -> None:
        """Give back some sequences, but no more than are still held."""
        num_released = min(num_sequences, self._num_held)
        self._num_held -= num_released
        self._open_by_tenant[self._tenant] -= num_released

    def release_all(self) -> None:
        self.release(self._num_held)


class ConcurrencyLimit:
    """Counts the open sequences by the tenant's name, so a new keys file or key resets nothing."""

    def __init__(self) -> None:
        self._open_by_tenant: Counter[str] = Counter()

    def reserve(self, tenant: Tenant, num_sequences: int) -> Reservation:
        """Count all of a request's sequences against its tenant, or refuse the request whole."""
        num_open = self._open_by_tenant[tenant.name]
        limit = tenant.max_concurrent
        if limit is not None and num_open + num_sequences > limit:
            advice = "try again shortly" if num_sequences <= limit else "send fewer at once"
            raise OverloadedError(
                f"this key may have {limit} sequences open, and {num_open} are; "
                f"this request adds {num_sequences}, so {advice}"
            )
        return Reservation(self._open_by_tenant, tenant.name, num_sequences)
