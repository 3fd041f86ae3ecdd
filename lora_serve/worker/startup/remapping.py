"""Keeps the pages of a checkpoint's files from piling up in a worker that loads it."""

from collections.abc import Callable

from torch import Tensor

from lora_kernels.quantized import Weight
from lora_serve.checkpoint.spec import Site
from lora_serve.checkpoint.weights import ALL_ROWS, Weights

_WEIGHTS_PER_MAPPING = 2**27
"""How many weights are read before the files are opened anew: 256 MiB of 16-bit ones."""
_WEIGHTS_PER_READER = 2**16
"""Or so many for each quantised module, if that is more. Thousands take seconds to open."""


class RemappedWeights:
    """`Weights` that are opened anew now and then, which unmaps the pages that have been read.

    Those would otherwise count as the worker's own until the last layer is built. For a quantised
    model they are the greater part of its peak.
    """

    def __init__(self, open_weights: Callable[[], Weights]) -> None:
        self._open_weights = open_weights
        self._weights = open_weights()
        self._num_read = 0
        self.spec = self._weights.spec
        num_readers = len(self.spec.modules) if self.spec.quantization else 0
        self._num_per_mapping = max(_WEIGHTS_PER_MAPPING, _WEIGHTS_PER_READER * num_readers)

    def stored(self, site: Site) -> Weight:
        return self._for_reading(site).stored(site)

    def dense(self, site: Site, rows: slice = ALL_ROWS) -> Tensor:
        return self._for_reading(site).dense(site, rows)

    def bias(self, site: Site) -> Tensor | None:
        return self._weights.bias(site)

    def constant(self, site: Site) -> Tensor:
        return self._weights.constant(site)

    def _for_reading(self, site: Site) -> Weights:
        if self._num_read >= self._num_per_mapping:
            self._weights = self._open_weights()
            self._num_read = 0
        if not site.role.is_norm:
            widths = self.spec.sites[site]
            self._num_read += widths.in_features * widths.out_features
        return self._weights
