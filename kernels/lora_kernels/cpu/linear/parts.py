"""The parts of a linear as the CPU backend keeps them. Each launches its own product."""

from collections.abc import Callable

from torch import Tensor

from lora_kernels.cpu.linear.dense import Outputs, linear, pack_panels, streamed_linear
from lora_kernels.cpu.linear.quantized import WORKSPACE_SIZE, quantized_linear
from lora_kernels.cpu.linear.quantized_inputs import Inputs, pack_inputs
from lora_kernels.cpu.linear.quantized_panels import pack_quantized_panels
from lora_kernels.cpu.runtime.launch import Flattened, Launcher
from lora_kernels.cpu.simd.product import MAX_ROWS
from lora_kernels.cpu.views import Ranges, SegmentsView
from lora_kernels.host import Arena
from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight

Allocate = Callable[..., Tensor]

_MAX_STREAMED_ROWS = 2
"""For each weight. With more rows, the arithmetic takes as long as the weight's traffic."""


class DensePart:
    """Floating-point weights."""

    def __init__(self, weight: Tensor, arena: Arena) -> None:
        self.out_features = weight.shape[-2]
        self._num_experts = weight.shape[:-2].numel()
        self._panels = pack_panels(weight, arena)

    def multiply(
        self,
        outputs: Outputs,
        x: Tensor,
        segments: SegmentsView | Flattened,
        upcoming: Ranges,
        launch: Launcher,
        empty: Allocate,
    ) -> None:
        num_rows, in_features = x.shape
        if num_rows <= _MAX_STREAMED_ROWS * self._num_experts:
            launch(streamed_linear, outputs, x, in_features, self._panels, segments)
        else:
            launch(linear, outputs, x, in_features, self._panels, segments, upcoming)


class QuantizedPart:
    """Codes, with their scales. Their product fetches nothing for the `upcoming` kernel."""

    def __init__(self, weight: QuantizedWeight, arena: Arena) -> None:
        self.out_features = weight.shape[-2]
        self._panels = pack_quantized_panels(weight, arena)
        self._flattened = Flattened(self._panels)

    def multiply(
        self,
        outputs: Outputs,
        x: Tensor,
        segments: SegmentsView | Flattened,
        upcoming: Ranges,
        launch: Launcher,
        empty: Allocate,
    ) -> None:
        in_features = x.shape[1]
        span = self._panels.span
        num_spans = ceil_div(in_features, span)
        view = segments.arguments if isinstance(segments, Flattened) else segments
        packed = empty(view.num_segments, MAX_ROWS, in_features + num_spans)
        inputs = Inputs(packed, in_features, num_spans)
        launch(pack_inputs, inputs, x, span, segments)
        workspaces = empty(launch.num_threads, WORKSPACE_SIZE)
        launch(quantized_linear, outputs, inputs, self._flattened, segments, workspaces)
