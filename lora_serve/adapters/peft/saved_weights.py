"""Sorts out the copies of whole weights that PEFT saves beside a LoRA.

A copy is either the adapter's own, from `modules_to_save`, or the base model's, which PEFT saves
when it adapts or resizes an embedding. The functions here change the modules in place.
"""

import torch

from lora_serve.adapters.convert.embeddings import EMBEDDING, HEAD, find_vocab_size
from lora_serve.adapters.peft.config import USE_ITS_OWN_CONFIG, LoraSettings
from lora_serve.adapters.peft.keys import ModuleTensors, TensorKind
from lora_serve.adapters.peft.naming import Naming
from lora_serve.adapters.peft.patterns import is_listed
from lora_serve.adapters.storage.tensors import RawTensor
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.checkpoint.weights import Weights, share_of
from lora_serve.errors import AdapterError


def resolve_copies(
    modules: dict[str, ModuleTensors], naming: Naming, settings: LoraSettings, spec: ModelSpec
) -> None:
    """Check the copies against `modules_to_save`, and give each its true `TensorKind`."""
    listed = _modules_to_save(naming, settings, spec)
    _check_modules_to_save(modules, listed, settings, spec)
    if settings.ensure_weight_tying and spec.tie_word_embeddings:
        _drop_replaced_originals(modules, listed, spec)
    for path, tensors in modules.items():
        # The key of a module that PEFT saved only for its size looks like one of `modules_to_save`.
        is_copied = TensorKind.WEIGHT in tensors and path in spec.modules
        if is_copied and path not in listed:
            copy = tensors.pop(TensorKind.WEIGHT)
            if tensors.setdefault(TensorKind.BASE_WEIGHT, copy) != copy:
                raise AdapterError(f"{path}.weight is saved twice, with different values")


def drop_unchanged_copies(modules: dict[str, ModuleTensors], base: Weights) -> None:
    """Drop the copies of base weights that equal the served ones.

    PEFT saves the whole embedding or head beside a LoRA on it, and that is most of the file.
    """
    spec = base.spec
    copies = {
        path: tensors[TensorKind.BASE_WEIGHT]
        for path, tensors in modules.items()
        if TensorKind.BASE_WEIGHT in tensors and path in spec.modules
    }
    if not copies:
        return
    find_vocab_size(modules, spec)  # a check, made while the copies can contradict the factors
    unchanged = {path for path, copy in copies.items() if _equals_base_weight(path, copy, base)}
    if spec.is_head_tied:
        tied = copies.keys() & {spec.key_map.path(EMBEDDING), spec.key_map.path(HEAD)}
        if not tied <= unchanged:  # they contradict each other, which conversion reports
            unchanged -= tied
    for path in unchanged:
        del modules[path][TensorKind.BASE_WEIGHT]


def _modules_to_save(naming: Naming, settings: LoraSettings, spec: ModelSpec) -> set[str]:
    """Return the paths of the model's modules that `modules_to_save` selects."""
    names = settings.modules_to_save
    if not names:
        return set()
    return {path for path in spec.modules if is_listed(naming.saved_name(path), names)}


def _check_modules_to_save(
    modules: dict[str, ModuleTensors], listed: set[str], settings: LoraSettings, spec: ModelSpec
) -> None:
    copied = {path for path, tensors in modules.items() if TensorKind.WEIGHT in tensors}
    # A full model with a tied head lacks one module.
    is_whole = len(copied & spec.modules.keys()) >= len(spec.modules) - 1
    if is_whole and not settings.modules_to_save:
        raise AdapterError(
            "the weights are a full model's, not an adapter's; serve it as the base model"
        )
    if missing := listed - copied:
        path = min(missing)
        raise AdapterError(
            f"modules_to_save names {path}, but {path}.weight is missing; {USE_ITS_OWN_CONFIG}"
        )


def _drop_replaced_originals(
    modules: dict[str, ModuleTensors], listed: set[str], spec: ModelSpec
) -> None:
    """Drop the base's tied weight where the adapter has replaced both of its sides.

    PEFT replaces a tied head along with the embedding, unlisted, and may save the original too.
    """
    embedding_path = spec.key_map.path(EMBEDDING)
    head_path = spec.key_map.path(HEAD)
    if embedding_path not in listed or head_path in listed:
        return
    head = modules.get(head_path, {})
    replacement = head.get(TensorKind.WEIGHT)
    original = head.get(TensorKind.BASE_WEIGHT)
    if replacement and original and original != replacement:
        del head[TensorKind.BASE_WEIGHT]
        modules[embedding_path].pop(TensorKind.BASE_WEIGHT, None)


def _equals_base_weight(path: str, copy: RawTensor, base: Weights) -> bool:
    module = base.spec.modules[path]
    saved = copy.tensor()
    if module.is_transposed and saved.dim() == 2:
        saved = saved.t()
    if len(module.sites) > 1 and saved.shape != (module.out_features, module.in_features):
        return False
    return all(
        torch.equal(share_of(module, site, saved), base.dense(site)) for site in module.sites
    )
