"""A customer of the server, and the callers that the keys file does not list."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

DEFAULT_MAX_STORED_BYTES = 20 << 30


@dataclass(frozen=True, slots=True)
class Tenant:
    """Whoever holds a key: the names that exist for it, and its share of the server."""

    name: str
    """What the log, the metrics and the scheduler know it by. Empty without a keys file."""
    patterns: tuple[str, ...] = ("*",)
    """Globs of the adapter names that exist for it. Every tenant has the base model."""
    can_push: bool = False
    """Whether it may push, route and unload those names."""
    weight: float = 1.0
    """Its share of the tokens under contention."""
    max_concurrent: int | None = None
    """The most sequences that it may have open on each ingress."""
    max_stored_bytes: int | None = DEFAULT_MAX_STORED_BYTES
    """The most that the versions which it has pushed may hold."""

    @property
    def sees_every_name(self) -> bool:
        return "*" in self.patterns

    def matches(self, name: str) -> bool:
        """Return whether an adapter exists for this tenant, by its canonical name with no digest.

        A `*` also matches slashes, so `acme-x/../globex` fits `acme-*`. Such a path is nobody's
        canonical name, and so matches only for a tenant that sees every name.
        """
        if self.sees_every_name:
            return True
        if ".." in name.split("/"):
            return False
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)


ANYONE = Tenant("")
"""The caller of a client route on a server without a keys file."""
ADMIN = Tenant("(admin)", can_push=True, max_stored_bytes=None)
"""The caller of an admin route, and with a keys file the holder of the admin key on any route."""
API_KEY_HOLDER = Tenant("(api key)")
"""The holder of the API key on a server with a keys file."""
