"""A base for backends that watch another backend at work."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from lora_kernels.interface import Backend


def _forwarded(operation: str) -> Callable[..., Any]:
    def forward(self: "BackendWrapper", *arguments: Any) -> Any:
        return self.call(operation, *arguments)

    return forward


class BackendWrapper(Backend):
    """Sends every operation through `call`, with its arguments by position.

    `linear_with_lora` goes as its two parts, so that each is seen by itself.
    """

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.device, inner.activation_dtype)
        self.inner = inner
        self.max_segment_len = inner.max_segment_len

    @abstractmethod
    def call(self, operation: str, *arguments: Any) -> Any:
        """Run the operation of this name on `inner`, and return its result."""

    simplify = _forwarded("simplify")
    pack = _forwarded("pack")
    first_outputs = _forwarded("first_outputs")
    linear = _forwarded("linear")
    add_lora = _forwarded("add_lora")
    affine = _forwarded("affine")
    paged_linear = _forwarded("paged_linear")
    norm = _forwarded("norm")
    norm_heads = _forwarded("norm_heads")
    activate = _forwarded("activate")
    gate = _forwarded("gate")
    scale = _forwarded("scale")
    softcap = _forwarded("softcap")
    add = _forwarded("add")
    store_kv = _forwarded("store_kv")
    attend = _forwarded("attend")
    delta_net = _forwarded("delta_net")
    route = _forwarded("route")
    repeat_rows = _forwarded("repeat_rows")
    group_rows = _forwarded("group_rows")
    grouped_linear = _forwarded("grouped_linear")
    map_to_experts = _forwarded("map_to_experts")
    combine = _forwarded("combine")
    argmax = _forwarded("argmax")
    apply_penalties = _forwarded("apply_penalties")
    truncate = _forwarded("truncate")
    draw = _forwarded("draw")
