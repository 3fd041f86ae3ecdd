"""Remembers what a name served before each change, for a rollback to return to."""

from collections.abc import Mapping
from typing import NamedTuple

from lora_serve.identity import AdapterName, Digest

MAX_ROLLBACKS = 8


class Model(NamedTuple):
    """Something that can get a name's requests. The name's own versions always have a digest."""

    name: AdapterName | None
    """None for the base model."""
    digest: Digest | None = None


BASE = Model(None)

Traffic = Mapping[Model, float]
"""Each model that gets some of a name's requests, with its weight. Several are a canary."""

Trail = tuple[Model, ...]
"""The models that had all of a name's requests before, the latest first. It has no canaries."""


def after_change(name: AdapterName, trail: Trail, before: Traffic, after: Traffic) -> Trail:
    """Return the trail of a name whose traffic has moved from `before` to `after`."""
    if len(before) == 1:
        trail = (*before, *trail)
    if len(after) == 1:
        trail = tuple(model for model in trail if model not in after)
    elif after and len(before) <= 1:
        trail = _at_canary_start(name, trail, before, after)
    return tuple(dict.fromkeys(trail))[:MAX_ROLLBACKS]


def after_route(name: AdapterName, trail: Trail, before: Traffic, after: Traffic) -> Trail:
    """Do as `after_change`, but forget what a rollback leaves, so that the next goes further."""
    is_rollback = bool(trail) and tuple(after) == trail[:1]
    return trail[1:] if is_rollback else after_change(name, trail, before, after)


def _at_canary_start(name: AdapterName, trail: Trail, before: Traffic, canary: Traffic) -> Trail:
    """Keep a rollback from giving everything to the model that is on trial.

    A version that was pushed for `BASE=90 NAME=10` or `@OLD=90 NAME=10` has had all the requests
    just before, however briefly. Only the weights show that it is not the stable side.
    """
    if not before.keys() <= canary.keys():
        return trail
    half = sum(canary.values()) / 2
    for index, model in enumerate(trail):
        if canary.get(model, 0) > half:
            return trail[index:]
    if any(model.name != name for model in before):
        return trail
    if canary.get(BASE, 0) >= half:
        return (BASE, *(model for model in trail if model not in canary))
    others_weight = sum(weight for model, weight in canary.items() if model.name != name)
    return () if others_weight > half else trail
