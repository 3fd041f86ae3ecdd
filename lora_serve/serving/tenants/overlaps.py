"""Finding the patterns by which two tenants may see one name, which is usually a mistake."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from lora_serve.serving.tenants.tenant import Tenant

_WILDCARD = re.compile(r"[*?]|\[.+?\]")


class Claim(NamedTuple):
    """One pattern of one tenant."""

    prefix: str
    """The text before its first wildcard."""
    suffix: str
    """The text after its last wildcard."""
    pattern: str
    tenant: str

    @property
    def is_literal(self) -> bool:
        return self.prefix == self.pattern


def find_overlaps(tenants: Iterable[Tenant]) -> Iterator[tuple[Claim, Claim]]:
    """Yield the pairs of different tenants' patterns that one name may match.

    That is exact for patterns whose only wildcard is `*`. With others it may find too many.
    """
    claims = sorted(_claim(pattern, tenant) for tenant in tenants for pattern in tenant.patterns)
    # In this order, the claims whose prefixes begin with a claim's own follow it directly.
    for position, claim in enumerate(claims):
        for later in range(position + 1, len(claims)):
            other = claims[later]
            if not other.prefix.startswith(claim.prefix):
                break
            if claim.tenant != other.tenant and _may_share_a_name(claim, other):
                yield claim, other


def _claim(pattern: str, tenant: Tenant) -> Claim:
    pieces = _WILDCARD.split(pattern)
    return Claim(pieces[0], pieces[-1], pattern, tenant.name)


def _may_share_a_name(first: Claim, second: Claim) -> bool:
    if first.is_literal:
        return fnmatchcase(first.pattern, second.pattern)
    if second.is_literal:
        return fnmatchcase(second.pattern, first.pattern)
    return first.suffix.endswith(second.suffix) or second.suffix.endswith(first.suffix)
