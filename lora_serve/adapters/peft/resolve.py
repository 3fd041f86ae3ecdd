"""Checking a LoRA's tensors against its config, and resolving the config module by module."""

import math
from collections.abc import Collection

import torch

from lora_serve.adapters import limits
from lora_serve.adapters.convert import experts
from lora_serve.adapters.convert.embeddings import EMBEDDING, HEAD, table_paths, vocabulary_size
from lora_serve.adapters.peft.config import BlockDiagonal, LoraSettings
from lora_serve.adapters.peft.keys import ModuleTensors, Part
from lora_serve.adapters.peft.patterns import Matcher, is_listed
from lora_serve.adapters.storage.files import LORA_CONFIG
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.adapters.storage.tensors import Raw
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

_LORA_PARTS = frozenset((Part.A, Part.B, Part.LORA_BIAS, Part.MAGNITUDE))
_SAME_RUN = "use the config that was saved with these weights"


def resolve(
    modules: dict[str, ModuleTensors], settings: LoraSettings, base: Weights
) -> StoredAdapter:
    spec = base.spec
    if spec.has_experts:
        modules = experts.name_stacks(modules, spec, settings.peft_version)
    adapted = {path: parts for path, parts in modules.items() if not _LORA_PARTS.isdisjoint(parts)}
    for path, parts in adapted.items():
        _check_parts(path, parts, settings, spec)
    if settings.use_bdlora:
        _expand_blocks(adapted, settings.use_bdlora)
    matcher = Matcher()
    _check_targets(adapted, settings, spec, matcher)
    scales = _scales(adapted, settings, spec, matcher)
    if spec.has_experts:
        names = {path: spec.key_map.normalise_router(path) for path in modules}
        if len(set(names.values())) < len(names):
            raise AdapterError("a router is saved twice, under its old name and its new one")
        modules = {names[path]: parts for path, parts in modules.items()}
        scales = {names[path]: scale for path, scale in scales.items()}
    _check_saved_modules(modules, settings, spec)
    if settings.ensure_weight_tying and spec.tie_word_embeddings:
        _drop_replaced_originals(modules, settings, spec)
    for path, parts in modules.items():
        if (Part.WEIGHT in parts or Part.BASE_WEIGHT in parts) and path in spec.modules:
            _classify_copy(path, parts, settings)
    token_ids = _token_ids(modules, settings, spec)
    _drop_unchanged_copies(modules, base)
    return StoredAdapter(
        {path: parts for path, parts in modules.items() if parts}, scales, token_ids
    )


def _check_parts(path: str, parts: ModuleTensors, settings: LoraSettings, spec: ModelSpec) -> None:
    for part in Part.A, Part.B:
        if part not in parts:
            raise AdapterError(f"{path}.{part} is missing; save the adapter again")
        if len(parts[part].shape) != 2:
            raise AdapterError(
                f"{path}.{part} has shape {list(parts[part].shape)}, which is not a matrix"
            )
    if settings.use_dora != (Part.MAGNITUDE in parts):
        raise _mismatch("use_dora", settings.use_dora, f"{path}.{Part.MAGNITUDE}")
    if settings.lora_bias != (Part.LORA_BIAS in parts):
        is_lookup = path in spec.modules and spec.modules[path].sites[0].role.is_lookup
        if not is_lookup:
            raise _mismatch("lora_bias", settings.lora_bias, f"{path}.lora_B.bias")


def _mismatch(setting: str, is_set: bool, key: str) -> AdapterError:
    if is_set:
        return AdapterError(f"{setting} is set, but {key} is missing; {_SAME_RUN}")
    return AdapterError(f"{key} is saved, but {setting} is not set; {_SAME_RUN}")


def _expand_blocks(adapted: dict[str, ModuleTensors], blocks: BlockDiagonal) -> None:
    """BD-LoRA saves only the diagonal blocks of one factor."""
    names = {Part.A: blocks.target_modules_bd_a or [], Part.B: blocks.target_modules_bd_b or []}
    packed = [
        (path, part)
        for path in adapted
        for part in names
        if any(name in path for name in names[part])
    ]
    size = blocks.nblocks * sum(len(adapted[path][part].data) for path, part in packed)
    if size > limits.WEIGHT_BYTES:
        raise AdapterError(
            f"use_bdlora expands to {size:,} bytes, over the limit of {limits.WEIGHT_BYTES:,}"
        )
    for path, part in packed:
        parts = adapted[path]
        if parts[Part.A].shape[0] % blocks.nblocks or parts[part].shape[0] % blocks.nblocks:
            raise AdapterError(f"use_bdlora: {path}.{part} is not made of {blocks.nblocks} blocks")
        parts[part] = Raw.of(torch.block_diag(*parts[part].tensor().chunk(blocks.nblocks)))


def _check_targets(
    paths: Collection[str], settings: LoraSettings, spec: ModelSpec, matcher: Matcher
) -> None:
    """PEFT would drop the factors of a module that the config leaves out, though they were trained."""
    # PEFT renames the targets among experts, and adds a tied head without listing it.
    unlisted = (Role.ROUTER, Role.HEAD) if settings.ensure_weight_tying else (Role.ROUTER,)
    sites = {path: spec.modules[path].sites[0] for path in paths if path in spec.modules}
    layers = {
        path: s.layer for path, s in sites.items() if s.expert is None and s.role not in unlisted
    }
    if settings.target_parameters:
        layers = {
            p: n
            for p, n in layers.items()
            if not is_listed(f"{p}.weight", settings.target_parameters)
        }
    targets, chosen = settings.target_modules, settings.layers_to_transform
    # A default, a shorthand or another family's names select nothing here, and then the tensors decide.
    selected = matcher.select("target_modules", targets, layers) or layers.keys()
    left_out = {
        "target_modules": layers.keys() - selected,
        "exclude_modules": matcher.select(
            "exclude_modules", settings.exclude_modules or [], layers
        ),
    }
    if chosen != [] and isinstance(targets, list):
        kept = {None, *(chosen if isinstance(chosen, list) else [chosen])}
        left_out["layers_to_transform"] = {
            p for p, n in layers.items() if n not in kept and p not in targets
        }
    for setting, names in left_out.items():
        if names:
            raise AdapterError(
                f"{min(names)} has factors, but {setting} leaves it out; make the two agree"
            )


def _scales(
    adapted: dict[str, ModuleTensors], settings: LoraSettings, spec: ModelSpec, matcher: Matcher
) -> dict[str, float]:
    # The patterns see a targeted parameter's name in place of its module's.
    names = {path: path for path in adapted}
    if settings.target_parameters:
        names |= {
            p: f"{p}.weight"
            for p in adapted
            if is_listed(f"{p}.weight", settings.target_parameters)
        }
    ranks = matcher.look_up("rank_pattern", settings.rank_pattern, names.values())
    alphas = matcher.look_up("alpha_pattern", settings.alpha_pattern, names.values())
    scales = {}
    for path, name in names.items():
        rank = ranks.get(name, settings.r)
        saved = adapted[path][Part.A].shape[0]
        if stack := spec.key_map.stack_at(path):
            saved //= experts.count_experts(path, stack, spec)
        if saved != rank:
            if name not in ranks and "r" not in settings.model_fields_set:
                raise AdapterError(
                    f'{LORA_CONFIG} has no r, and {path} has rank {saved}; add "r": {saved}'
                )
            setting = "rank_pattern" if name in ranks else "r"
            raise AdapterError(
                f"{setting} gives {path} rank {rank}, but its tensors have rank {saved}; {_SAME_RUN}"
            )
        alpha = alphas.get(name, settings.lora_alpha)
        scales[path] = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
    return scales


def _check_saved_modules(
    modules: dict[str, ModuleTensors], settings: LoraSettings, spec: ModelSpec
) -> None:
    layers = [path for path in spec.modules if Part.WEIGHT in modules.get(path, ())]
    if len(layers) >= len(spec.modules) - 1 and not settings.modules_to_save:
        raise AdapterError(
            "the weights are a full model's, not an adapter's; serve it as the base model"
        )
    for path in spec.modules if settings.modules_to_save else ():
        if is_listed(path, settings.modules_to_save) and Part.WEIGHT not in modules.get(path, ()):
            raise AdapterError(
                f"modules_to_save names {path}, but {path}.weight is missing; {_SAME_RUN}"
            )


def _drop_replaced_originals(
    modules: dict[str, ModuleTensors], settings: LoraSettings, spec: ModelSpec
) -> None:
    """PEFT replaces a tied head along with the embedding, unlisted, and may save the original of both too."""
    paths = table_paths(spec)
    if not is_listed(paths[EMBEDDING], settings.modules_to_save):
        return
    if is_listed(paths[HEAD], settings.modules_to_save):
        return
    embedding, head = modules[paths[EMBEDDING]], modules.get(paths[HEAD], {})
    if Part.WEIGHT in head and head.get(Part.BASE_WEIGHT, head[Part.WEIGHT]) != head[Part.WEIGHT]:
        del head[Part.BASE_WEIGHT]
        embedding.pop(Part.BASE_WEIGHT, None)


def _classify_copy(path: str, parts: ModuleTensors, settings: LoraSettings) -> None:
    """The key of a module that PEFT saved only for its size looks the same as one of `modules_to_save`."""
    if Part.WEIGHT in parts and not is_listed(path, settings.modules_to_save):
        copy = parts.pop(Part.WEIGHT)
        if parts.setdefault(Part.BASE_WEIGHT, copy) != copy:
            raise AdapterError(f"{path}.weight is saved twice, with different values")


def _token_ids(
    modules: dict[str, ModuleTensors], settings: LoraSettings, spec: ModelSpec
) -> dict[str, list[int]]:
    indices = settings.trainable_token_indices
    saved = [path for path, parts in modules.items() if Part.TOKENS in parts]
    if not indices and not saved:
        return {}
    paths = table_paths(spec)
    by_name = indices if isinstance(indices, dict) else {paths[EMBEDDING]: indices}
    ids = {
        p: own
        for p in paths.values()
        for name, own in by_name.items()
        if own and is_listed(p, [name])
    }
    follower = paths[HEAD] if spec.tie_word_embeddings and paths[EMBEDDING] in ids else None
    if follower and follower in saved:
        ids.setdefault(follower, ids[paths[EMBEDDING]])
    elif follower and ids.get(follower) == ids[paths[EMBEDDING]]:
        del ids[follower]  # the same tokens on both sides of a tied weight are one tensor
    if differing := ids.keys() ^ set(saved):
        path = min(differing)
        raise _mismatch("trainable_token_indices", path in ids, f"{path}.trainable_tokens_delta")
    return ids


def _drop_unchanged_copies(modules: dict[str, ModuleTensors], base: Weights) -> None:
    """PEFT saves the whole embedding or head beside a LoRA on it, which is most of the file."""
    copied = [
        path
        for path, parts in modules.items()
        if Part.BASE_WEIGHT in parts and path in base.spec.modules
    ]
    if copied:
        vocabulary_size(modules, base.spec)  # while the copies can still contradict the factors
    unchanged = {
        path for path in copied if _is_base_weight(path, modules[path][Part.BASE_WEIGHT], base)
    }
    if unchanged and base.spec.is_head_tied:
        paths = table_paths(base.spec)
        tied = {paths[EMBEDDING], paths[HEAD]}.intersection(copied)
        if not tied <= unchanged:  # they contradict each other, which conversion reports
            unchanged -= tied
    for path in unchanged:
        del modules[path][Part.BASE_WEIGHT]


def _is_base_weight(path: str, copy: Raw, base: Weights) -> bool:
    module, saved = base.spec.modules[path], copy.tensor()
    if module.is_transposed and saved.dim() == 2:
        saved = saved.t()
    weights = [base.dense(site) for site in module.sites]
    if saved.shape != (sum(map(len, weights)), *weights[0].shape[1:]):
        return False
    return all(map(torch.equal, saved.split([len(weight) for weight in weights]), weights))
