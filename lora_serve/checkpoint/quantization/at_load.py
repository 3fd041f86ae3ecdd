"""`--quantization`: a floating-point checkpoint, rounded one weight at a time as it is read."""

from torch import Tensor

from lora_kernels.quantized import INPUT_ALIGNMENT, Weight
from lora_serve.checkpoint.quantization.rounding import (
    NF4_BLOCK_SIZE,
    Rounder,
    quantize,
    round_to_int4,
    round_to_int8,
    round_to_nf4,
)
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.checkpoint.weights import ALL_ROWS, Weights

_DECODER_ROUNDERS: dict[str, Rounder] = {
    "int8": round_to_int8,
    "int4": round_to_int4,
    "nf4": round_to_nf4,
}
_HEAD_ROUNDERS: dict[str, Rounder] = {"int8": round_to_int8, "int4": round_to_int8}


def as_served(weights: Weights, quantization: str | None) -> Weights:
    """Return the weights that a server with this `--quantization` runs on.

    A quantised checkpoint is never rounded further, even where it leaves a linear in 16 bits.
    """
    if quantization is None or weights.spec.quantization:
        return weights
    return QuantizedAtLoad(weights, quantization)


class QuantizedAtLoad:
    """`Weights` whose linears are rounded each time that they are asked for. It keeps none."""

    def __init__(self, weights: Weights, quantization: str) -> None:
        self.spec = weights.spec
        self._weights = weights
        self._quantization = quantization

    def stored(self, site: Site) -> Weight:
        weight = self._weights.stored(site)
        rounder = self._rounder(site)
        return quantize(weight, rounder) if rounder and isinstance(weight, Tensor) else weight

    def dense(self, site: Site, rows: slice = ALL_ROWS) -> Tensor:
        rounder = self._rounder(site)
        if not rounder:
            return self._weights.dense(site, rows)
        start, stop, _ = rows.indices(self.spec.sites[site].out_features)
        # NF4's blocks may cross rows, but never these bounds.
        first = start - start % NF4_BLOCK_SIZE
        around = self._weights.dense(site, slice(first, stop + -stop % NF4_BLOCK_SIZE))
        return quantize(around, rounder).rows(slice(start - first, stop - first)).dequantize()

    def bias(self, site: Site) -> Tensor | None:
        return self._weights.bias(site)

    def constant(self, site: Site) -> Tensor:
        return self._weights.constant(site)

    def _rounder(self, site: Site) -> Rounder | None:
        """Return how a site is rounded, or None if it stays as it is.

        A router stays, since it is small, and its rounding would choose other experts.
        """
        role = site.role
        if role.is_norm or role.is_lookup or role is Role.ROUTER:
            return None
        if self.spec.sites[site].in_features % INPUT_ALIGNMENT:
            return None
        rounders = _HEAD_ROUNDERS if role is Role.HEAD else _DECODER_ROUNDERS
        return rounders.get(self._quantization)
