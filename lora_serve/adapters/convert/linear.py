"""Converts the modules of the decoder layers: linears and norms."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lora_serve.adapters.canonical import Factors, Update
from lora_serve.adapters.convert.saved_module import SavedModule
from lora_serve.adapters.peft.keys import COPIES, FACTORS, TensorKind
from lora_serve.checkpoint.spec import Module, Role, Site
from lora_serve.checkpoint.weights import Weights, share_of
from lora_serve.errors import AdapterError

_LINEAR_KINDS = FACTORS | {TensorKind.LORA_BIAS, TensorKind.MAGNITUDE}
_BLOCK_ELEMENTS = 1 << 22


def linear_updates(
    saved: SavedModule, module: Module, base: Weights
) -> Iterator[tuple[Site, Update]]:
    """Yield the update of each site of a linear. The sites of a fused one share its A."""
    if not COPIES.isdisjoint(saved.tensors):
        yield module.site, _replaced_router(saved, module, base)
        return
    factors = saved.factors(module.in_features, module.out_features)
    if saved.tensors.keys() == FACTORS and len(module.sites) == 1:  # by far the most common
        yield module.site, Update(factors)
        return

    saved.allow_only(_LINEAR_KINDS | {TensorKind.BIAS} if module.has_bias else _LINEAR_KINDS)
    vectors = {
        kind: saved.tensor(kind, module.out_features).float()
        for kind in (TensorKind.LORA_BIAS, TensorKind.MAGNITUDE, TensorKind.BIAS)
        if saved.has(kind)
    }
    for site in module.sites:
        site_factors = replace(factors, b=share_of(module, site, factors.b)) if factors else None
        site_vectors = {kind: share_of(module, site, vector) for kind, vector in vectors.items()}
        yield site, _site_update(saved.path, site, site_factors, site_vectors, base)


def norm_update(saved: SavedModule, module: Module, base: Weights) -> Update:
    """Convert a replaced norm. Whichever of its weight and bias was not saved is the base's."""
    saved.allow_only(COPIES | {TensorKind.BIAS} if module.has_bias else COPIES)
    gain = saved.weight_copy(module.out_features)
    if gain is None:
        gain = base.dense(module.site)
    if offset := base.spec.sites[module.site].weight_offset:
        gain = gain.float() + offset
    if saved.has(TensorKind.BIAS):
        return Update(gain=gain, bias=saved.tensor(TensorKind.BIAS, module.out_features))
    return Update(gain=gain, bias=base.bias(module.site))


def dora_gain(
    path: str, magnitude: Tensor, read_rows: Callable[[slice], Tensor], factors: Factors
) -> Tensor:
    """Compute DoRA's gain: `magnitude` over the norm of each row of the updated weight.

    `read_rows` gives some rows of the weight, which is [out_features, in_features].
    """
    blocks = row_blocks(num_rows=len(factors.b), row_size=factors.a.shape[1])
    norms = torch.cat([merge_rows(read_rows(rows), factors, rows).norm(dim=1) for rows in blocks])
    gain = magnitude.float() / norms
    if not gain.isfinite().all() or not norms.isfinite().all():
        raise AdapterError(
            f"{path}: DoRA divides by the norm of a row, and one is zero or infinite"
        )
    return gain


def merge_rows(values: Tensor, factors: Factors, rows: slice) -> Tensor:
    """Add the low-rank update to `values`, which are these `rows` of a weight, in float32."""
    b = factors.b[rows].float()
    return torch.addmm(values.float(), b, factors.a.float(), alpha=factors.scale)


def row_blocks(num_rows: int, row_size: int) -> Iterator[slice]:
    """Cut a matrix into runs of rows small enough to widen to float32, as a whole head is not."""
    step = max(1, _BLOCK_ELEMENTS // row_size)
    return (slice(start, start + step) for start in range(0, num_rows, step))


def _site_update(
    path: str, site: Site, factors: Factors | None, vectors: dict[TensorKind, Tensor], base: Weights
) -> Update:
    """Fold DoRA's magnitude, a replaced bias and LoRA's own bias into one gain and one bias."""
    gain = None
    if factors and TensorKind.MAGNITUDE in vectors:
        gain = dora_gain(path, vectors[TensorKind.MAGNITUDE], partial(base.dense, site), factors)

    bias = None
    base_bias = base.bias(site)
    if base_bias is not None and (gain is not None or TensorKind.BIAS in vectors):
        # The canonical form adds the base's bias and scales it with the rest, so take that out.
        wanted = vectors.get(TensorKind.BIAS, base_bias).float()
        already_added = base_bias.float() if gain is None else base_bias.float() * gain
        bias = wanted - already_added
    if factors and TensorKind.LORA_BIAS in vectors:
        bias = factors.scale * vectors[TensorKind.LORA_BIAS] + (0 if bias is None else bias)
    return Update(factors, gain, bias)


def _replaced_router(saved: SavedModule, module: Module, base: Weights) -> Update:
    """Convert a replaced router, which has so few outputs that its whole change is of low rank."""
    if module.site.role is not Role.ROUTER:
        raise AdapterError(
            f"{saved.path}.weight replaces a whole linear layer, and only embeddings, the head, "
            "norms and routers can be replaced; merge the adapter into the base and serve the "
            "result as a model"
        )
    saved.allow_only(COPIES)
    weight = saved.weight_copy(module.out_features, module.in_features)
    assert weight is not None
    change = weight.float() - base.dense(module.site).float()
    return Update(Factors(a=change, b=torch.eye(module.out_features), scale=1.0))
