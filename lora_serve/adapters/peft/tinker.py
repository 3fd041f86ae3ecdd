"""The two ways in which Tinker's exports differ from PEFT's. PEFT itself loads neither."""

from collections.abc import Mapping
from dataclasses import replace

from lora_serve.adapters.peft.keys import FACTORS, ModuleTensors, TensorKind
from lora_serve.checkpoint.spec import ModelSpec, Module, Role, Site

_FUSED = "in_proj_qkv"
_PARTS = {"in_proj_q": Role.DELTA_Q, "in_proj_k": Role.DELTA_K, "in_proj_v": Role.DELTA_V}


def split_projection(path: str, spec: ModelSpec) -> Module | None:
    """Describe the module at `path`, if it is the q, k or v part of a delta net's projection."""
    parent, _, name = path.rpartition(".")
    fused = spec.modules.get(f"{parent}.{_FUSED}")
    if fused is None or name not in _PARTS:
        return None
    site = fused.site._replace(role=_PARTS[name])
    return replace(fused, sites=(site,), widths=(spec.sites[site].out_features,))


def has_head_under_embedding(modules: Mapping[str, ModuleTensors], spec: ModelSpec) -> bool:
    """Tell whether the factors under a tied embedding's name are shaped as the head's.

    Tinker trains the head alone, but names its factors after the weight that the checkpoint has.
    """
    if not spec.tie_word_embeddings or spec.key_map.head in modules:
        return False
    tensors = modules.get(spec.key_map.path(Site(Role.EMBEDDING)), {})
    if tensors.keys() != FACTORS or spec.hidden_size == spec.vocab_size:
        return False
    takes_hidden_state = tensors[TensorKind.A].shape[1:] == (spec.hidden_size,)
    return takes_hidden_state and tensors[TensorKind.B].shape[:1] == (spec.vocab_size,)
