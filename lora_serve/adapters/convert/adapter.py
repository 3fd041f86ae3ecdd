"""Converts a stored adapter to the canonical form. A tensor that finds no place refuses it."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.adapters.convert.classifier import score_weight
from lora_serve.adapters.convert.embeddings import (
    EMBEDDING_SITES,
    HEAD,
    TOKEN_EMBEDDINGS,
    embedding_updates,
    find_vocab_size,
)
from lora_serve.adapters.convert.experts import split_stack
from lora_serve.adapters.convert.linear import linear_updates, norm_update
from lora_serve.adapters.convert.medusa import medusa_heads
from lora_serve.adapters.convert.saved_module import SavedModule
from lora_serve.adapters.peft.keys import COPIES, MEDUSA, SCORE, TensorKind
from lora_serve.adapters.peft.tinker import split_projection
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.checkpoint.spec import ModelSpec, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

_TASK_HEADS = ("classifier", "v_head", "qa_outputs")


def check_fit(stored: StoredAdapter, spec: ModelSpec) -> None:
    """Refuse an adapter of another model from its names and shapes, before any tensor is read."""
    vocab_size = find_vocab_size(stored.modules, spec)
    for path, tensors in stored.modules.items():
        module = spec.modules.get(path) or split_projection(path, spec)
        if module is None:
            if path != SCORE and not path.startswith(MEDUSA) and not spec.key_map.stack_at(path):
                raise _no_such_module(path, spec)
        elif TensorKind.A in tensors and not module.site.role.is_norm:
            rank = tensors[TensorKind.A].shape[0]
            in_features = vocab_size if module.site in TOKEN_EMBEDDINGS else module.in_features
            out_features = vocab_size if module.site == HEAD else module.out_features
            saved = SavedModule.of(stored, path)
            saved.check_shape(TensorKind.A, rank, in_features)
            saved.check_shape(TensorKind.B, out_features, rank)


def convert(stored: StoredAdapter, base: Weights) -> Adapter:
    """Hand each of the adapter's modules to the converter for its kind."""
    spec = base.spec
    updates: dict[Site, Update] = {}
    medusa_modules = {}
    adapts_embeddings = False
    for path in stored.modules:
        saved = SavedModule.of(stored, path)
        module = spec.modules.get(path) or split_projection(path, spec)
        if module is None:
            if path.startswith(MEDUSA):
                medusa_modules[path] = saved
            elif stack := spec.key_map.stack_at(path):
                _add_once(updates, path, split_stack(saved, stack, spec))
            elif path != SCORE:
                raise _no_such_module(path, spec)
        elif module.site in EMBEDDING_SITES:
            adapts_embeddings = True  # these are converted together, since they may be tied
        elif module.site.role.is_norm:
            updates[module.site] = norm_update(saved, module, base)
        else:
            _add_once(updates, path, linear_updates(saved, module, base))

    vocab_size = spec.vocab_size
    if adapts_embeddings:
        more_updates, vocab_size = embedding_updates(stored, base)
        updates |= more_updates
    heads = medusa_heads(medusa_modules, spec, vocab_size)
    return Adapter(updates, vocab_size, heads, score_weight(stored))


def _add_once(updates: dict[Site, Update], path: str, new: Iterable[tuple[Site, Update]]) -> None:
    for site, update in new:
        if updates.setdefault(site, update) is not update:
            raise AdapterError(f"{path} is saved both fused and in parts")


def _no_such_module(path: str, spec: ModelSpec) -> AdapterError:
    """Make the refusal of a module that the model lacks, with its likely cause."""
    key_map = spec.key_map
    if f"{path}.weight" in map(key_map.path, spec.constants):
        return AdapterError(
            f"{path} cannot be adapted; merge the adapter into the base and serve the result as a "
            "model"
        )
    if path.partition(".")[0] in _TASK_HEADS:
        advice = f"of the heads of other tasks, only SEQ_CLS's {SCORE} is served"
    elif f"{key_map.trunk}.{path}" in spec.modules or key_map.unwrap(path) in spec.modules:
        advice = (
            "it was trained on the model without its head, as for embeddings; train it as CAUSAL_LM"
        )
    else:
        advice = "was it trained on another model?"
    model = f"this {spec.family} model with {spec.num_layers} layers"
    return AdapterError(f"{path} is not a module of {model}; {advice}")


def count_parameters(adapter: Adapter) -> int:
    return sum(tensor.numel() for tensor in tensors_of(adapter))


def tensors_of(adapter: Adapter) -> Iterator[torch.Tensor]:
    """Yield every tensor of parameters in the adapter."""
    for update in adapter.updates.values():
        if update.factors:
            yield update.factors.a
            yield update.factors.b
        if update.rows:
            yield update.rows.values
        if update.gain is not None:
            yield update.gain
        if update.bias is not None:
            yield update.bias
    for head in adapter.medusa_heads:
        for block in head.blocks:
            yield from block
        if head.output is not None:
            yield head.output
    if adapter.score is not None:
        yield adapter.score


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
