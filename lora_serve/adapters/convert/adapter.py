"""From a stored adapter to the canonical form. Any tensor that finds no place refuses the adapter."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.adapters.convert.embeddings import (
    EMBEDDING,
    HEAD,
    POSITIONS,
    table_updates,
    vocabulary_size,
)
from lora_serve.adapters.convert.experts import split_stack
from lora_serve.adapters.convert.linear import linear_updates, norm_update
from lora_serve.adapters.convert.medusa import medusa_heads
from lora_serve.adapters.peft.keys import MEDUSA, Part
from lora_serve.adapters.storage.stored_adapter import StoredAdapter, check_shape
from lora_serve.checkpoint.spec import ModelSpec, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

_TABLES = frozenset((EMBEDDING, POSITIONS, HEAD))


def check_fit(source: StoredAdapter, spec: ModelSpec) -> None:
    """Refuse an adapter of another model from its names and shapes, before any tensor is read."""
    vocab_size = vocabulary_size(source.modules, spec)
    for path, parts in source.modules.items():
        module = spec.modules.get(path)
        if module is None:
            if not path.startswith(MEDUSA) and not spec.key_map.stack_at(path):
                raise _no_such_module(path, spec)
        elif Part.A in parts and not module.sites[0].role.is_norm:
            rank = parts[Part.A].shape[0]
            inputs = vocab_size if module.sites[0] == EMBEDDING else module.in_features
            outputs = vocab_size if module.sites[0] == HEAD else module.out_features
            check_shape(path, parts, Part.A, rank, inputs)
            check_shape(path, parts, Part.B, outputs, rank)


def _no_such_module(path: str, spec: ModelSpec) -> AdapterError:
    if path.partition(".")[0] in ("score", "classifier", "v_head", "qa_outputs"):
        advice = (
            "it is the head of a classifier or a reward model, and only text generation is served"
        )
    elif any(known.partition(".")[2] == path for known in spec.modules):
        advice = (
            "it was trained on the model without its head, as for embeddings; train it as CAUSAL_LM"
        )
    else:
        advice = "was it trained on another model?"
    model = f"this {spec.family} model with {spec.num_layers} layers"
    return AdapterError(f"{path} is not a module of {model}; {advice}")


def convert(source: StoredAdapter, base: Weights) -> Adapter:
    spec = base.spec
    updates: dict[Site, Update] = {}
    medusa, has_tables = {}, False
    for path, parts in source.modules.items():
        module, scale = spec.modules.get(path), source.scales.get(path, 0.0)
        if module is None and path.startswith(MEDUSA):
            medusa[path] = parts
        elif module is None and (stack := spec.key_map.stack_at(path)):
            _place(updates, path, split_stack(path, parts, scale, stack, spec))
        elif module is None:
            raise _no_such_module(path, spec)
        elif module.sites[0] in _TABLES:
            has_tables = True
        elif module.sites[0].role.is_norm:
            updates[module.sites[0]] = norm_update(path, parts, module, base)
        else:
            _place(updates, path, linear_updates(path, parts, scale, module, base))
    tables, vocab_size = table_updates(source, base) if has_tables else ({}, spec.vocab_size)
    return Adapter(updates | tables, vocab_size, medusa_heads(medusa, spec, vocab_size))


def _place(updates: dict[Site, Update], path: str, new: Iterable[tuple[Site, Update]]) -> None:
    for site, update in new:
        if updates.setdefault(site, update) is not update:
            raise AdapterError(f"{path} is saved both fused and per expert")


def count_parameters(adapter: Adapter) -> int:
    return sum(tensor.numel() for tensor in tensors_of(adapter))


def tensors_of(adapter: Adapter) -> Iterator[torch.Tensor]:
    for update in adapter.updates.values():
        if update.factors:
            yield from (update.factors.a, update.factors.b)
        if update.rows:
            yield update.rows.values
        yield from (vector for vector in (update.gain, update.bias) if vector is not None)
    for head in adapter.medusa_heads:
        yield from (tensor for block in head.blocks for tensor in block)
        if head.output is not None:
            yield head.output


def features(source: StoredAdapter, adapter: Adapter, base: Weights) -> list[str]:
    """All that it does beyond adding to the outputs of modules, none of which has a weighted sum."""
    parts = {
        part for path, own in source.modules.items() if not path.startswith(MEDUSA) for part in own
    }
    found = {
        "DoRA": Part.MAGNITUDE in parts,
        "a resized vocabulary": adapter.vocab_size != base.spec.vocab_size,
        "trainable tokens": Part.TOKENS in parts,
        "replaced weights": Part.WEIGHT in parts or Part.BASE_WEIGHT in parts,
        "replaced biases": Part.BIAS in parts,
        "Medusa heads": bool(adapter.medusa_heads),
        "its own tokenizer or chat template": source.tokenizer is not None,
    }
    return [name for name, present in found.items() if present]


def add_up(parts: Sequence[tuple[Adapter, float]]) -> Adapter:
    """The weighted sum of adapters that have no `features`: their factors side by side, and their biases."""
    by_site: dict[Site, list[tuple[Update, float]]] = {}
    for adapter, weight in parts:
        for site, update in adapter.updates.items():
            by_site.setdefault(site, []).append((update, weight))
    return Adapter(
        {site: _add_updates(terms) for site, terms in by_site.items()}, parts[0][0].vocab_size
    )


def _add_updates(terms: list[tuple[Update, float]]) -> Update:
    factors = [
        Factors(f.a, f.b, f.scale * weight) for update, weight in terms if (f := update.factors)
    ]
    biases = [update.bias * weight for update, weight in terms if update.bias is not None]
    bias = sum(biases[1:], biases[0]) if biases else None
    if len(factors) == 1:
        return Update(factors[0], bias=bias)
    # B carries each term's share of the largest scale, so that it stays within 16-bit range.
    scale = max((f.scale for f in factors), key=abs) or 1.0
    b = torch.cat([f.b.float() * (f.scale / scale) for f in factors], dim=1)
    return Update(Factors(torch.cat([f.a for f in factors]), b, scale), bias=bias)
