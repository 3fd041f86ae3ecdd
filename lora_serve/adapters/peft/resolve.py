"""Checks a LoRA's tensors against its config, and resolves the config module by module."""

import math
from collections.abc import Collection

import torch

from lora_serve.adapters import limits
from lora_serve.adapters.convert import experts
from lora_serve.adapters.convert.embeddings import EMBEDDING, HEAD, embedding_paths
from lora_serve.adapters.peft import tinker
from lora_serve.adapters.peft.config import USE_ITS_OWN_CONFIG, BlockDiagonal, LoraSettings
from lora_serve.adapters.peft.keys import FACTORS, ModuleTensors, TensorKind
from lora_serve.adapters.peft.naming import Naming
from lora_serve.adapters.peft.patterns import PatternMatcher, is_listed
from lora_serve.adapters.peft.saved_weights import drop_unchanged_copies, resolve_copies
from lora_serve.adapters.storage.files import LORA_CONFIG
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.adapters.storage.tensors import RawTensor
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

_LORA_KINDS = FACTORS | {TensorKind.LORA_BIAS, TensorKind.MAGNITUDE}


def resolve_lora(
    modules: dict[str, ModuleTensors], naming: Naming, settings: LoraSettings, base: Weights
) -> StoredAdapter:
    """Fold the config into the tensors, so that the result needs none. This changes `modules`."""
    spec = base.spec
    if tinker.has_head_under_embedding(modules, spec):
        embedding = spec.key_map.path(EMBEDDING)
        modules[spec.key_map.head] = modules.pop(embedding)
        naming = naming._replace(head=naming.saved_name(embedding))
    if spec.has_experts:
        modules = experts.name_stacks(modules, spec, settings.peft_version)

    adapted = {
        path: tensors for path, tensors in modules.items() if not _LORA_KINDS.isdisjoint(tensors)
    }
    for path, tensors in adapted.items():
        _check_lora_tensors(path, tensors, settings, spec)
    if settings.use_bdlora:
        _expand_blocks(adapted, settings.use_bdlora)
    matcher = PatternMatcher()
    _check_targets(adapted, naming, settings, spec, matcher)
    scales = _resolve_scales(adapted, naming, settings, spec, matcher)

    # Only now, since the config's patterns know a router by the name that it was saved under.
    if spec.has_experts:
        renamed = {path: spec.key_map.normalise_router(path) for path in modules}
        if len(set(renamed.values())) < len(renamed):
            raise AdapterError("a router is saved twice, under its old name and its new one")
        modules = {renamed[path]: tensors for path, tensors in modules.items()}
        scales = {renamed[path]: scale for path, scale in scales.items()}

    resolve_copies(modules, naming, settings, spec)
    token_ids = _resolve_trainable_tokens(modules, naming, settings, spec)
    drop_unchanged_copies(modules, base)
    modules = {path: tensors for path, tensors in modules.items() if tensors}
    return StoredAdapter(modules, scales, token_ids)


def _check_lora_tensors(
    path: str, tensors: ModuleTensors, settings: LoraSettings, spec: ModelSpec
) -> None:
    """Require both factors, and a magnitude or a bias exactly if the config asks for one."""
    for kind in (TensorKind.A, TensorKind.B):
        if kind not in tensors:
            raise AdapterError(f"{path}.{kind} is missing; save the adapter again")
        shape = tensors[kind].shape
        if len(shape) != 2:
            raise AdapterError(f"{path}.{kind} has shape {list(shape)}, which is not a matrix")
    if settings.use_qalora and _pools_inputs(path, tensors, settings, spec):
        raise AdapterError(
            "use_qalora is not supported: QA-LoRA averages the inputs of each group of a GPTQ "
            "weight; train a plain LoRA or QLoRA"
        )
    if settings.use_dora != (TensorKind.MAGNITUDE in tensors):
        raise _mismatch("use_dora", settings.use_dora, f"{path}.{TensorKind.MAGNITUDE}")
    if settings.lora_bias != (TensorKind.LORA_BIAS in tensors):
        is_lookup = path in spec.modules and spec.modules[path].site.role.is_lookup
        if not is_lookup:
            raise _mismatch("lora_bias", settings.lora_bias, f"{path}.lora_B.bias")


def _pools_inputs(
    path: str, tensors: ModuleTensors, settings: LoraSettings, spec: ModelSpec
) -> bool:
    """Tell whether A has a column for each of QA-LoRA's groups, in place of each input."""
    num_pooled = tensors[TensorKind.A].shape[1] * settings.qalora_group_size
    return path in spec.modules and num_pooled == spec.modules[path].in_features


def _mismatch(setting: str, is_set: bool, key: str) -> AdapterError:
    if is_set:
        return AdapterError(f"{setting} is set, but {key} is missing; {USE_ITS_OWN_CONFIG}")
    return AdapterError(f"{key} is saved, but {setting} is not set; {USE_ITS_OWN_CONFIG}")


def _expand_blocks(adapted: dict[str, ModuleTensors], settings: BlockDiagonal) -> None:
    """Make BD-LoRA's factors whole, in place. It saves only the diagonal blocks of one factor."""
    num_blocks = settings.nblocks
    targets = {
        TensorKind.A: settings.target_modules_bd_a or [],
        TensorKind.B: settings.target_modules_bd_b or [],
    }
    block_diagonal = [
        (path, kind)
        for path in adapted
        for kind, names in targets.items()
        if any(name in path for name in names)
    ]
    num_bytes = num_blocks * sum(len(adapted[path][kind].data) for path, kind in block_diagonal)
    if num_bytes > limits.WEIGHT_BYTES:
        raise AdapterError(
            f"use_bdlora expands to {num_bytes:,} bytes, over the limit of {limits.WEIGHT_BYTES:,}"
        )
    for path, kind in block_diagonal:
        tensors = adapted[path]
        rank = tensors[TensorKind.A].shape[0]
        if rank % num_blocks or tensors[kind].shape[0] % num_blocks:
            raise AdapterError(f"use_bdlora: {path}.{kind} is not made of {num_blocks} blocks")
        blocks = tensors[kind].tensor().chunk(num_blocks)
        tensors[kind] = RawTensor.of(torch.block_diag(*blocks))


def _check_targets(
    paths: Collection[str],
    naming: Naming,
    settings: LoraSettings,
    spec: ModelSpec,
    matcher: PatternMatcher,
) -> None:
    """Refuse factors on a module that the config leaves out.

    PEFT would drop them in silence, though they were trained.
    """
    sites = _sites_that_need_listing(paths, naming, settings, spec)
    targets = settings.target_modules
    # A default, a shorthand or another family's names select nothing. The tensors decide then.
    selected = matcher.select("target_modules", targets, sites) or sites.keys()
    left_out = {
        "target_modules": sites.keys() - selected,
        "exclude_modules": matcher.select("exclude_modules", settings.exclude_modules or [], sites),
    }
    layers = settings.layers_to_transform
    if layers != [] and isinstance(targets, list):
        layers = layers if isinstance(layers, list) else [layers]
        kept_layers = {None, *layers}
        left_out["layers_to_transform"] = {
            name
            for name, site in sites.items()
            if site.layer not in kept_layers and name not in targets
        }
    for setting, names in left_out.items():
        if names:
            raise AdapterError(
                f"{min(names)} has factors, but {setting} leaves it out; make the two agree"
            )


def _sites_that_need_listing(
    paths: Collection[str], naming: Naming, settings: LoraSettings, spec: ModelSpec
) -> dict[str, Site]:
    """Pick the modules that PEFT adapts only if `target_modules` selects them, by saved name."""
    # PEFT renames the targets among experts, and adds a tied head without listing it.
    exempt_roles = (Role.ROUTER, Role.HEAD) if settings.ensure_weight_tying else (Role.ROUTER,)
    sites = {
        naming.saved_name(path): spec.modules[path].site for path in paths if path in spec.modules
    }
    return {
        name: site
        for name, site in sites.items()
        if site.expert is None
        and site.role not in exempt_roles
        and not _is_targeted_parameter(name, settings)
    }


def _is_targeted_parameter(name: str, settings: LoraSettings) -> bool:
    targets = settings.target_parameters
    return bool(targets) and is_listed(f"{name}.weight", targets)


def _resolve_scales(
    adapted: dict[str, ModuleTensors],
    naming: Naming,
    settings: LoraSettings,
    spec: ModelSpec,
    matcher: PatternMatcher,
) -> dict[str, float]:
    """Compute each module's scale from its rank and alpha, and check the rank against its A."""
    names = {}
    for path in adapted:
        name = naming.saved_name(path)
        # The patterns see a targeted parameter's name in place of its module's.
        names[path] = f"{name}.weight" if _is_targeted_parameter(name, settings) else name
    ranks = matcher.look_up("rank_pattern", settings.rank_pattern, names.values())
    alphas = matcher.look_up("alpha_pattern", settings.alpha_pattern, names.values())
    scales = {}
    for path, name in names.items():
        rank = ranks.get(name, settings.r)
        saved_rank = adapted[path][TensorKind.A].shape[0]
        if stack := spec.key_map.stack_at(path):
            saved_rank //= experts.count_experts(path, stack, spec)
        if saved_rank != rank:
            if name not in ranks and "r" not in settings.model_fields_set:
                raise AdapterError(
                    f"{LORA_CONFIG} has no r, and {path} has rank {saved_rank}; "
                    f'add "r": {saved_rank}'
                )
            setting = "rank_pattern" if name in ranks else "r"
            raise AdapterError(
                f"{setting} gives {path} rank {rank}, but its tensors have rank {saved_rank}; "
                f"{USE_ITS_OWN_CONFIG}"
            )
        alpha = alphas.get(name, settings.lora_alpha)
        scales[path] = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
    return scales


def _resolve_trainable_tokens(
    modules: dict[str, ModuleTensors], naming: Naming, settings: LoraSettings, spec: ModelSpec
) -> dict[str, list[int]]:
    """Return the ids of each module's trainable tokens, and check that just those were saved."""
    indices = settings.trainable_token_indices
    saved = {path for path, tensors in modules.items() if TensorKind.TOKENS in tensors}
    if not indices and not saved:
        return {}
    paths = embedding_paths(spec)
    embedding = paths[EMBEDDING]
    head = paths[HEAD]
    ids_by_name = indices if isinstance(indices, dict) else {naming.saved_name(embedding): indices}
    token_ids = {
        path: ids
        for path in paths.values()
        for name, ids in ids_by_name.items()
        if ids and is_listed(naming.saved_name(path), [name])
    }
    if spec.tie_word_embeddings and embedding in token_ids:
        if head in saved and head not in token_ids:
            token_ids[head] = token_ids[embedding]
            _require_same_tokens(modules, embedding, head)
        elif head not in saved and token_ids.get(head) == token_ids[embedding]:
            del token_ids[head]  # the same tokens on both sides of a tied weight are one tensor
    if differing := token_ids.keys() ^ saved:
        path = min(differing)
        key = f"{path}.trainable_tokens_delta"
        raise _mismatch("trainable_token_indices", path in token_ids, key)
    return token_ids


def _require_same_tokens(modules: dict[str, ModuleTensors], embedding: str, head: str) -> None:
    """Refuse a tied head whose copy of the embedding's trainable tokens is not a copy."""
    original = modules.get(embedding, {}).get(TensorKind.TOKENS)
    if original and original != modules[head][TensorKind.TOKENS]:
        raise AdapterError(
            f"{embedding} and {head} are saved with different trainable tokens, but the base "
            "model ties them; save the adapter again"
        )
