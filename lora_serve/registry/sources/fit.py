"""Decides whether the replicas can hold an adapter, before it gets a name."""

import torch

from lora_serve.adapters.canonical import Adapter, tensors_of
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import AdapterError
from lora_serve.model.lora.packing import layout_of, num_pages_needed
from lora_serve.registry.sources.ingest import PoolRoom


def require_fit(adapter: Adapter, spec: ModelSpec, room: PoolRoom) -> None:
    """Refuse an adapter that every request would fail on."""
    layout = layout_of(room.pool_format)
    # A request needs a page of KV beside its adapter.
    num_pages = num_pages_needed(adapter, spec, room.tp_size, layout) + 1
    num_bytes = num_pages * layout.page_bytes
    if num_bytes > room.pool_bytes:
        raise AdapterError(
            f"it needs {num_bytes / 2**20:.1f} MiB on each shard, and the pool has "
            f"{room.pool_bytes / 2**20:.1f} MiB; raise --pool-memory"
        )
    is_float16 = layout.adapter_dtype == torch.float16
    if is_float16 and any(map(_overflows_float16, tensors_of(adapter))):
        raise AdapterError(
            "it holds values beyond the range of float16; serve with --dtype bfloat16 or float32"
        )


def _overflows_float16(tensor: torch.Tensor) -> bool:
    if tensor.dim() <= 1:  # gains and biases, the only vectors, stay in float32
        return False
    extremes = torch.stack(tensor.aminmax())
    return bool(extremes.half().isinf().any())
