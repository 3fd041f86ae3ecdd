"""Adds adapters up in canonical form, and names what keeps one out of a sum."""

from collections.abc import Sequence

import torch

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.adapters.peft.keys import COPIES, MEDUSA, SCORE, TensorKind
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.checkpoint.spec import Site
from lora_serve.checkpoint.weights import Weights


def features(stored: StoredAdapter, adapter: Adapter, base: Weights) -> list[str]:
    """Name all that the adapter does beyond adding to outputs. None of it can be summed."""
    kinds: set[str] = set()
    for path, tensors in stored.modules.items():
        if path != SCORE and not path.startswith(MEDUSA):
            kinds.update(tensors)
    is_present = {
        "a classifier's head": stored.classifier is not None,
        "DoRA": TensorKind.MAGNITUDE in kinds,
        "a resized vocabulary": adapter.vocab_size != base.spec.vocab_size,
        "trainable tokens": TensorKind.TOKENS in kinds,
        "replaced weights": not COPIES.isdisjoint(kinds),
        "replaced biases": TensorKind.BIAS in kinds,
        "Medusa heads": bool(adapter.medusa_heads),
        "its own tokenizer or chat template": stored.tokenizer is not None,
    }
    return [name for name in is_present if is_present[name]]


def add_up(parts: Sequence[tuple[Adapter, float]]) -> Adapter:
    """Compute the weighted sum of adapters that have no `features`, given each with its scale."""
    by_site: dict[Site, list[tuple[Update, float]]] = {}
    for adapter, scale in parts:
        for site, update in adapter.updates.items():
            by_site.setdefault(site, []).append((update, scale))
    updates = {site: _add_updates(site_parts) for site, site_parts in by_site.items()}
    first_adapter, _ = parts[0]
    return Adapter(updates, first_adapter.vocab_size)


def _add_updates(parts: list[tuple[Update, float]]) -> Update:
    """Lay the factors side by side, so that their ranks add up, and add the biases."""
    scaled = []
    bias = None
    for update, scale in parts:
        if factors := update.factors:
            scaled.append(Factors(factors.a, factors.b, factors.scale * scale))
        if update.bias is not None:
            bias = update.bias * scale if bias is None else bias + update.bias * scale
    if len(scaled) == 1:
        return Update(scaled[0], bias=bias)
    # B carries each part's share of the largest scale, so that it stays within 16-bit range.
    largest = max((factors.scale for factors in scaled), key=abs) or 1.0
    a = torch.cat([factors.a for factors in scaled])
    b = torch.cat([factors.b.float() * (factors.scale / largest) for factors in scaled], dim=1)
    return Update(Factors(a, b, largest), bias=bias)
