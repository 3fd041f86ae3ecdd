"""A backend that runs each operation twice, with plain PyTorch as the reference.

Operations are compared one by one, on the same inputs. Over a whole model, rounding in 16 bits adds
up and can send a token to another expert, so no tolerance would tell a fault from noise.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora_kernels.interface import Backend
from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    DeltaNetLayer,
    LoRAMapping,
    Routing,
)
from lora_kernels.pool import Pool
from lora_kernels.portable import PortableBackend
from lora_kernels.portable.delta_net import stored_state
from lora_kernels.wrapper import BackendWrapper

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a row's error, relative to its length."""
_MAX_QKV = 8
"""Some models have keys so large that their last bit sways the softmax."""


class ComparingBackend(BackendWrapper):
    """Notes where `inner` differs from the reference.

    It does not raise, since the other workers wait in the step's collectives. `kv_pool` is the
    reference's own, and needs only the pages in which the steps keep their KV and their state. So
    each backend advances a state of its own, once.
    """

    def __init__(self, inner: Backend, kv_pool: Pool, max_rank: int) -> None:
        super().__init__(inner)
        self.differences: dict[str, str] = {}
        """The first of each operation."""
        self._reference = PortableBackend(inner.device, inner.activation_dtype)
        self._kv_pool = kv_pool
        self._max_rank = max_rank

    def call(self, operation: str, *arguments: Any) -> Any:
        """Run an operation on both. It returns a result, or changes its first argument, or both."""
        run_inner = getattr(self.inner, operation)
        is_plain_torch = getattr(type(self.inner), operation) is getattr(Backend, operation)
        if is_plain_torch:
            return run_inner(*arguments)

        first, *others = arguments
        if operation == "store_kv":
            first.clamp_(-_MAX_QKV, _MAX_QKV)
        twin = first.clone()
        twin_others = [twin if other is first else self._for_reference(other) for other in others]
        # A fault in the fused attention that torch would choose would be blamed on the kernels.
        with sdpa_kernel(SDPBackend.MATH):
            expected = getattr(self._reference, operation)(twin, *twin_others)
        actual = run_inner(*arguments)

        if operation == "store_kv":
            # What it leaves in the place of k is each backend's own affair.
            layer = next(other for other in others if isinstance(other, AttentionLayer))
            q_size = layer.num_heads * layer.head_dim
            self._compare(operation, first[:, :q_size], twin[:, :q_size])
        else:
            self._compare(operation, first, twin)
        if isinstance(actual, Routing):
            self._compare_routing(actual, expected)
        elif actual is not None:
            self._compare(operation, actual, expected)
        if operation == "delta_net":
            self._compare_state(*others[-2:])
        return actual

    def _for_reference(self, argument: Any) -> Any:
        """Give the reference its own pool, and tight bounds, since it pays for loose ones."""
        if isinstance(argument, AttentionMetadata):
            return replace(
                argument,
                pool=self._kv_pool,
                block_tables=argument.block_tables.clamp(0, self._kv_pool.spare_page),
                max_seq_len=int(argument.positions.max()) + 1,
            )
        if isinstance(argument, LoRAMapping):
            num_used = int(argument.token_lora_indices.max()) + 1
            return replace(argument, loras=argument.loras[:num_used], max_rank=self._max_rank)
        return argument

    def _compare_routing(self, actual: Routing, expected: Routing) -> None:
        if not torch.equal(actual.expert_ids, expected.expert_ids):
            self.differences.setdefault("route", "route chose other experts")
        self._compare("route", actual.weights, expected.weights)

    def _compare_state(self, layer: DeltaNetLayer, batch: AttentionMetadata) -> None:
        """Compare what was stored for later steps, with a row for each sequence and head."""
        first_pages = batch.block_tables[batch.block_table_starts[layer.place.group]]
        is_real = first_pages != batch.pool.spare_page  # All padding writes to that one page.
        names = ("delta_net's state", "delta_net's convolution state")
        actuals = stored_state(layer, batch)
        expecteds = stored_state(layer, self._for_reference(batch))
        for name, actual, expected in zip(names, actuals, expecteds, strict=True):
            self._compare(name, actual[is_real].flatten(0, 1), expected[is_real].flatten(0, 1))

    def _compare(self, operation: str, actual: Tensor, expected: Tensor) -> None:
        lengths = expected.float().norm(dim=1)
        # A row that happens to be short is held to the scale of the others.
        scales = lengths.maximum(lengths.nanmedian() / 4).clamp(min=1e-6)
        errors = (actual.float() - expected.float()).norm(dim=1) / scales
        # A random adapter can take a model beyond the range of float16.
        errors[~lengths.isfinite()] = 0

        row = int(errors.argmax())  # NaN counts as the largest.
        error = float(errors[row])
        if not error <= TOLERANCES[actual.dtype]:
            difference = f"{operation} is off by {error:.1%} in row {row} of {list(actual.shape)}"
            self.differences.setdefault(operation, difference)
