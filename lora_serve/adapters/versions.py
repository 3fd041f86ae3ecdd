"""What a name means to a request: its versions, and the route that splits its traffic."""

import hashlib
import math
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo, AdapterName

MAX_TARGETS = 16
_VERSIONED = re.compile(r"(.+)@([0-9a-fA-F]{12,})", re.DOTALL)


class VersionedName(NamedTuple):
    """`NAME@DIGEST`, taken apart."""

    name: AdapterName
    prefix: str
    """The start of a digest. It is empty if the text had none."""


class AdapterVersion(NamedTuple):
    """One adapter in a name's history."""

    info: AdapterInfo
    created: int
    """When it joined the history, in Unix seconds."""


class Target(NamedTuple):
    """Where a route sends a share of its requests."""

    name: AdapterName | None
    """None for the base model."""
    version: AdapterInfo | None
    """None for whichever version of that name is active."""
    weight: float

    @property
    def model(self) -> str:
        """What a request would ask for to get this target. The base model's is empty."""
        return f"{self.name}@{self.version.digest}" if self.version else self.name or ""


@dataclass(frozen=True, slots=True)
class Binding:
    """All that an ingress knows of one name."""

    active: AdapterInfo | None = None
    """None if a source must be read first, or if the name has only a route or staged versions."""
    versions: tuple[AdapterVersion, ...] = ()
    """The newest first."""
    targets: tuple[Target, ...] = ()
    """The name's route, which wins over `active`."""
    previous: str | None = None
    """The model that a rollback would go to: empty for the base, and the name for no route."""
    has_source: bool = True
    """Whether there is an active version, or a folder or repository to read one from."""
    problem: str | None = None
    """Why the source, as it is now, was refused."""

    @property
    def served(self) -> list[AdapterInfo]:
        """The active version, and those that the route names by digest."""
        return list(filter(None, [self.active, *(target.version for target in self.targets)]))


def split_version(asked: str) -> VersionedName:
    found = _VERSIONED.fullmatch(asked)
    if found is None:
        return VersionedName(AdapterName(asked), "")
    return VersionedName(AdapterName(found[1]), found[2].lower())


def find_version(history: Iterable[AdapterInfo], asked: VersionedName) -> AdapterInfo | None:
    """Return the version of a name's history whose digest starts as asked, if there is one."""
    if not asked.prefix:
        return None
    matches = [info for info in history if info.digest.startswith(asked.prefix)]
    if len(matches) > 1:
        raise RequestError(
            f"{len(matches)} versions of {asked.name!r} start with {asked.prefix}; add digits",
            "model",
        )
    return matches[0] if matches else None


def choose_target(name: AdapterName, targets: Sequence[Target], user: str) -> Target:
    """Pick a target of the route `name`: always the same for one `user`, and at random for none.

    This is weighted rendezvous hashing. So the order of the targets has no say, and raising one
    target's weight moves users to that target alone.
    """
    key = user or secrets.token_hex(8)

    def score(target: Target) -> float:
        text = "\0".join((name, target.model, key))
        bits = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        uniform = (int.from_bytes(bits[:6]) + 0.5) / 2**48
        return target.weight / -math.log(uniform)

    return max(targets, key=score)
