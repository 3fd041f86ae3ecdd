"""Where a layer meets the adapters."""

from collections.abc import Sequence

from torch import Tensor

from lora_kernels.interface import Backend, LinearWeights
from lora_kernels.metadata import Projection
from lora_serve.checkpoint.spec import Site
from lora_serve.model.lora.mapping import LoRAMetadata
from lora_serve.model.sharding import ShardMap


class FusedSites:
    """The sites whose outputs one operation lays side by side, such as q, k and v."""

    def __init__(self, shard: ShardMap, sites: Sequence[Site]) -> None:
        indices = [shard.site_indices[site] for site in sites]
        first = indices[0]
        assert indices == list(range(first, first + len(sites))), "fused sites must be neighbours"
        self.projection = Projection(first, tuple(map(shard.output_width, sites)))
        self.mask = shard.mask_of(sites)

    def linear(
        self, x: Tensor, base: LinearWeights, lora: LoRAMetadata | None, backend: Backend
    ) -> Tensor:
        """Multiply each row by the `base` as its adapter changes it."""
        if lora and lora.sites.low_rank & self.mask:
            y = backend.linear_with_lora(x, base, self.projection, lora.mapping)
        else:
            y = backend.linear(x, base)
        self._apply_affine(y, lora, backend)
        return y

    def adapt_linear(
        self, y: Tensor, x: Tensor, lora: LoRAMetadata | None, backend: Backend
    ) -> None:
        """Turn the base's output `y`, for the input `x`, into each row's adapter's, in place."""
        if lora and lora.sites.low_rank & self.mask:
            backend.add_lora(y, x, self.projection, lora.mapping)
        self._apply_affine(y, lora, backend)

    def _apply_affine(self, y: Tensor, lora: LoRAMetadata | None, backend: Backend) -> None:
        if lora and lora.sites.affine & self.mask:
            backend.affine(y, y, self.projection, lora.mapping)
