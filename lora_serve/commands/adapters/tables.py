"""Writes model cards and the placement as text for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from lora_serve.adapters.versions import split_version

Json = dict[str, Any]

_SHORT_DIGEST = 12
"""The fewest digits that `NAME@DIGEST` takes."""


def adapters_table(cards: Sequence[Json], replicas: Sequence[Json] | None) -> str:
    """Tabulate each name's state, and on how many of the `replicas` it is resident and pinned."""
    headings = ["NAME", "RESIDENT", "PINNED", "PINNED_BY", "STATE", "DIGEST", "NOTE"]
    counts = {
        key: Counter(name for replica in replicas or () for name in replica[key])
        for key in ("resident", "pinned", "pinned_by_operator")
    }
    rows = [headings]
    for card in cards:
        name = card["id"]
        places = [f"{counts[key][name]}/{len(replicas or ())}" for key in ("resident", "pinned")]
        pinned_by = "demand" if counts["pinned"][name] else "-"
        if counts["pinned_by_operator"][name]:
            pinned_by = "operator"
        digest = short(card["digest"] or "-")
        rows.append([name, *places, pinned_by, card["state"], digest, _note(card)])
    if replicas is None:
        rows = [[row[0], *row[headings.index("STATE") :]] for row in rows]
    return _align(rows)


def versions_table(card: Json) -> str:
    """Tabulate a name's versions, the newest first, each with its share of the name's requests."""
    name = card["id"]
    shares: defaultdict[str, float] = defaultdict(float)
    for model, share in _shares(card.get("targets") or [{"model": name, "weight": 1}]):
        if split_version(model).name == name:
            shares[split_version(model).prefix or card["digest"]] += share
    rows = [["VERSION", "CREATED", "TRAFFIC"]]
    for version in card["versions"]:
        digest = version["digest"]
        created = f"{datetime.fromtimestamp(version['created'], UTC):%Y-%m-%dT%H:%M:%SZ}"
        traffic = _percent(shares[digest]) if shares[digest] else "-"
        rows.append([f"{name}@{short(digest)}", created, traffic])
    lines = [_align(rows) if card["versions"] else "no versions"]
    if card["state"] != "ready" or "targets" in card:
        lines.append(printable(f"{card['state']}: {_note(card) or 'its first request reads it'}"))
    return "\n".join(lines)


def describe_targets(targets: Sequence[Json]) -> str:
    """Spell a route, as in `a@0123456789ab 90%, b 10%`."""
    words = []
    for model, share in _shares(targets):
        name, digest = split_version(model)
        target = f"{name}@{short(digest)}" if len(digest) == 64 else model
        words.append(f"{target} {_percent(share)}" if len(targets) > 1 else target)
    return ", ".join(words)


def short(digest: str) -> str:
    return digest[:_SHORT_DIGEST]


def printable(text: str) -> str:
    """Escape control characters, so that an adapter's name cannot steer the terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def _note(card: Json) -> str:
    route = f"routed to {describe_targets(card['targets'])}" if "targets" in card else None
    return "; ".join(filter(None, [route, card["reason"]]))


def _shares(targets: Sequence[Json]) -> list[tuple[str, float]]:
    total = sum(target["weight"] for target in targets)
    return [(target["model"], target["weight"] / total) for target in targets]


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _align(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
