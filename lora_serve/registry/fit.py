"""Whether the replicas can hold an adapter, decided before it gets a name."""

from dataclasses import dataclass

import torch

from lora_serve.adapters.canonical import Adapter
from lora_serve.adapters.convert.adapter import tensors_of
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.engine.capacity import PoolFormat
from lora_serve.errors import AdapterError
from lora_serve.model.lora.packing import layout_of, num_pages_needed


@dataclass(frozen=True, slots=True)
class PoolRoom:
    """The smallest pool among the replicas."""

    spec: ModelSpec
    tp_size: int
    pool_format: PoolFormat
    pool_bytes: int

    def require_fit(self, adapter: Adapter) -> None:
        """Raise for an adapter that every request would fail on."""
        layout = layout_of(self.pool_format)
        # A request needs a page of KV beside it.
        num_pages = num_pages_needed(adapter, self.spec, self.tp_size, layout) + 1
        if num_pages * layout.page_bytes > self.pool_bytes:
            raise AdapterError(
                f"it needs {num_pages * layout.page_bytes / 2**20:.1f} MiB on each shard, and the pool has "
                f"{self.pool_bytes / 2**20:.1f} MiB; raise --pool-memory"
            )
        if layout.adapter_dtype == torch.float16 and any(
            map(_overflows_float16, tensors_of(adapter))
        ):
            raise AdapterError(
                "it holds values beyond the range of float16; serve with --dtype bfloat16 or float32"
            )


def _overflows_float16(tensor: torch.Tensor) -> bool:
    """Gains and biases, the only vectors, stay in float32."""
    return tensor.dim() > 1 and bool(torch.stack(tensor.aminmax()).half().isinf().any())
