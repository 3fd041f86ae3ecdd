"""A backend that runs each operation twice, with plain PyTorch as the reference.

Operations are compared one by one, on the same inputs. Over a whole model, rounding in 16 bits adds
up and can send a token to another expert, so no tolerance would tell a fault from noise.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora_kernels.interface import Backend, LinearWeights
from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    DeltaNetLayer,
    LoRAMapping,
    Routing,
)
from lora_kernels.pool import Pool, ceil_div
from lora_kernels.portable import PortableBackend
from lora_kernels.portable.delta_net import stored_state
from lora_kernels.wrapper import BackendWrapper
from lora_serve.worker.startup.memory import is_out_of_memory

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The largest error that a row may have, relative to its length."""
HAVE_SIMPLER_WAYS = ("attend", "linear", "grouped_linear")
"""The operations that `Backend.simplify` may rescue, even if their kernels do not compile."""
_FEWER_ROWS = (1, 32, 64)
"""Numbers of rows that are compared too, since each gets another kernel of the product."""
_WEIGHTS_AT_ONCE = 2**25
_MAX_QKV = 8
"""What q, k and v are clamped to. Some keys are so large that their last bit sways the softmax."""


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
        self._compared_products: set[tuple[object, ...]] = set()

    def call(self, operation: str, *arguments: Any) -> Any:
        """Run an operation on both. It returns a result, or changes its first argument, or both."""
        run_inner = getattr(self.inner, operation)
        is_plain_torch = getattr(type(self.inner), operation) is getattr(Backend, operation)
        if is_plain_torch:
            return run_inner(*arguments)

        first, *others = arguments
        if operation in ("linear", "grouped_linear") and not _is_dense(others[0]):
            return self._multiply(operation, *arguments)
        if operation == "linear":
            return run_inner(*arguments)
        if operation == "store_kv":
            first.clamp_(-_MAX_QKV, _MAX_QKV)
        twin = first.clone()
        twin_others = [twin if other is first else self._for_reference(other) for other in others]
        # A fault in the fused attention that torch would choose would be blamed on the kernels.
        with sdpa_kernel(SDPBackend.MATH):
            expected = getattr(self._reference, operation)(twin, *twin_others)
        actual = self._run_inner(operation, arguments, expected)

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

    def _run_inner(self, operation: str, arguments: tuple[Any, ...], expected: Any) -> Any:
        """Run an operation on `inner`. If it raises but has a simpler way, that is a difference."""
        try:
            return getattr(self.inner, operation)(*arguments)
        except Exception as error:
            if operation not in HAVE_SIMPLER_WAYS or is_out_of_memory(error):
                raise
            first_line = str(error).strip().partition("\n")[0]
            failure = f"{operation} failed ({type(error).__name__}: {first_line})"
            self.differences.setdefault(operation, failure)
            return expected

    def _multiply(self, operation: str, x: Tensor, linear: LinearWeights, *experts: Any) -> Tensor:
        """Run a quantised product. Only the first of each shape and kind is compared."""
        kinds = tuple(getattr(part, "kind", None) for part in linear.parts)
        product = operation, x.shape, linear.out_features, linear.bias is None, kinds
        if product in self._compared_products and operation not in self.differences:
            return getattr(self.inner, operation)(x, linear, *experts)
        self._compared_products.add(product)

        results = []
        for weight in _dense_slices(linear):
            of_slice = LinearWeights((weight if experts else weight[0],), None, weight.shape[1])
            results.append(getattr(self._reference, operation)(x, of_slice, *experts))
        expected = torch.cat(results, dim=1)
        if linear.bias is not None:
            expected += linear.bias

        fewer_rows = [] if experts else [count for count in _FEWER_ROWS if count < len(x)]
        for num_rows in *fewer_rows, len(x):
            actual = self._run_inner(
                operation, (x[:num_rows], linear, *experts), expected[:num_rows]
            )
            self._compare(operation, actual, expected[:num_rows])
        return actual

    def _for_reference(self, argument: Any) -> Any:
        """Give the reference its own pool, and tight bounds, since it pays for loose ones."""
        if isinstance(argument, AttentionMetadata):
            return replace(
                argument,
                pool=self._kv_pool,
                max_query_len=int(argument.query_start_loc.diff().max()),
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


def _is_dense(linear: LinearWeights) -> bool:
    return all(isinstance(part, Tensor) for part in linear.parts)


def _dense_slices(linear: LinearWeights) -> Iterator[Tensor]:
    """Yield a linear's outputs in floating point, as stacks. All at once might not fit."""
    for part in linear.parts:
        if isinstance(part, Tensor):
            yield part.view(-1, *part.shape[-2:])
            continue
        num_outputs = ceil_div(_WEIGHTS_AT_ONCE, len(part.codes) * part.in_features)
        for first in range(0, part.out_features, num_outputs):
            yield part.untile(slice(first, first + num_outputs)).dequantize()
