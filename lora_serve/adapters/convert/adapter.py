"""Converts a stored adapter to the canonical form. A tensor that finds no place refuses it."""

from collections.abc import Iterable

from lora_serve.adapters.canonical import Adapter, Update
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
from lora_serve.adapters.peft.keys import MEDUSA, SCORE, TensorKind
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
