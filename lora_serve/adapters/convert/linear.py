"""The updates of the decoder layers' modules: linears and norms."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lora_serve.adapters.canonical import Factors, Update
from lora_serve.adapters.peft.keys import ModuleTensors, Part
from lora_serve.adapters.storage.stored_adapter import allow_only, take
from lora_serve.checkpoint.spec import Module, Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

_PLAIN = frozenset((Part.A, Part.B))
_COPIES = frozenset((Part.WEIGHT, Part.BASE_WEIGHT))
_LINEAR = _PLAIN | {Part.LORA_BIAS, Part.MAGNITUDE, Part.BIAS}
_BLOCK_ELEMENTS = 1 << 22


def take_factors(
    path: str, parts: ModuleTensors, scale: float, inputs: int, outputs: int
) -> Factors | None:
    if Part.A not in parts:
        return None
    rank = parts[Part.A].shape[0]
    return Factors(
        take(path, parts, Part.A, rank, inputs), take(path, parts, Part.B, outputs, rank), scale
    )


def take_copy(path: str, parts: ModuleTensors, *shape: int) -> Tensor | None:
    """The saved weight that the module computes with."""
    copies = [
        take(path, parts, part, *shape) for part in (Part.WEIGHT, Part.BASE_WEIGHT) if part in parts
    ]
    return copies[0] if copies else None


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    """Runs of rows small enough to widen to float32, which a whole head is not."""
    step = max(1, _BLOCK_ELEMENTS // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def merged(weight: Tensor, factors: Factors, rows: slice) -> Tensor:
    return torch.addmm(
        weight[rows].float(), factors.b[rows].float(), factors.a.float(), alpha=factors.scale
    )


def dora_gain(path: str, magnitude: Tensor, weight: Tensor, factors: Factors) -> Tensor:
    """magnitude / the norm of each row of the updated weight, which is [outputs, inputs]."""
    norms = torch.cat([merged(weight, factors, rows).norm(dim=1) for rows in row_blocks(weight)])
    if not (gain := magnitude.float() / norms).isfinite().all() or not norms.isfinite().all():
        raise AdapterError(
            f"{path}: DoRA divides by the norm of a row, and one is zero or infinite"
        )
    return gain


def linear_updates(
    path: str, parts: ModuleTensors, scale: float, module: Module, base: Weights
) -> Iterator[tuple[Site, Update]]:
    if not _COPIES.isdisjoint(parts):
        yield module.sites[0], _replaced_router(path, parts, module, base)
        return
    factors = take_factors(path, parts, scale, module.in_features, module.out_features)
    if parts.keys() == _PLAIN and len(module.sites) == 1:
        yield module.sites[0], Update(factors)
        return
    allow_only(path, parts, _LINEAR if module.has_bias else _LINEAR - {Part.BIAS})
    vectors = {
        part: take(path, parts, part, module.out_features).float() for part in parts.keys() - _PLAIN
    }
    for site, rows in module.output_slices():
        own = factors and Factors(factors.a, factors.b[rows], scale)
        yield (
            site,
            _site_update(path, own, {part: v[rows] for part, v in vectors.items()}, base, site),
        )


def _site_update(
    path: str, factors: Factors | None, saved: dict[str, Tensor], base: Weights, site: Site
) -> Update:
    gain = bias = None
    if factors and Part.MAGNITUDE in saved:
        gain = dora_gain(path, saved[Part.MAGNITUDE], base.dense(site), factors)
    if (gain is not None or Part.BIAS in saved) and (base_bias := base.bias(site)) is not None:
        # The canonical form scales the base's bias with the rest, so take that back out.
        bias = saved.get(Part.BIAS, base_bias).float() - base_bias.float() * (
            1 if gain is None else gain
        )
    if factors and Part.LORA_BIAS in saved:
        bias = factors.scale * saved[Part.LORA_BIAS] + (0 if bias is None else bias)
    return Update(factors, gain, bias)


def _replaced_router(path: str, parts: ModuleTensors, module: Module, base: Weights) -> Update:
    """A router has so few outputs that its whole change is a low-rank update."""
    site = module.sites[0]
    if site.role is not Role.ROUTER:
        raise AdapterError(
            f"{path}.weight replaces a whole linear layer, and only embeddings, the head, norms and routers "
            "can be replaced; merge the adapter into the base and serve the result as a model"
        )
    allow_only(path, parts, _COPIES)
    weight = take_copy(path, parts, module.out_features, module.in_features)
    assert weight is not None
    return Update(
        Factors(weight.float() - base.dense(site).float(), torch.eye(module.out_features), 1.0)
    )


def norm_update(path: str, parts: ModuleTensors, module: Module, base: Weights) -> Update:
    site = module.sites[0]
    allow_only(path, parts, _COPIES | {Part.BIAS} if module.has_bias else _COPIES)
    gain = take_copy(path, parts, module.out_features)
    bias = (
        take(path, parts, Part.BIAS, module.out_features) if Part.BIAS in parts else base.bias(site)
    )
    return Update(gain=base.dense(site) if gain is None else gain, bias=bias)
