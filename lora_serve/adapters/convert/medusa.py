"""Converts Medusa heads. They are counted from the tensors: some published configs are wrong."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import pad

from lora_serve.adapters.canonical import MedusaHead
from lora_serve.adapters.convert.saved_module import SavedModule
from lora_serve.adapters.peft.keys import MEDUSA, TensorKind
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import AdapterError


def medusa_heads(
    modules: Mapping[str, SavedModule], spec: ModelSpec, vocab_size: int
) -> tuple[MedusaHead, ...]:
    """Gather the modules under `MEDUSA` into heads. `vocab_size` is the adapter's."""
    remaining = dict(modules)
    heads: list[MedusaHead] = []
    while head := _pop_head(f"{MEDUSA}.{len(heads)}", remaining, spec, vocab_size):
        heads.append(head)
    if remaining:
        raise AdapterError(
            f"{min(remaining)} belongs to no Medusa head; heads and blocks count up from 0"
        )
    if len({(len(head.blocks), head.output is None) for head in heads}) > 1:
        raise AdapterError("the Medusa heads differ in their layers; some tensors are missing")
    return tuple(heads)


def _pop_head(
    path: str, remaining: dict[str, SavedModule], spec: ModelSpec, vocab_size: int
) -> MedusaHead | None:
    """Take the blocks and the output of the head at `path` out of `remaining`, if it is there."""
    blocks: list[tuple[Tensor, Tensor]] = []
    while block := remaining.pop(f"{path}.{len(blocks)}.linear", None):
        block.allow_only(frozenset((TensorKind.WEIGHT, TensorKind.BIAS)))
        weight = block.tensor(TensorKind.WEIGHT, spec.hidden_size, spec.hidden_size)
        bias = block.tensor(TensorKind.BIAS, spec.hidden_size)
        blocks.append((weight, bias))
    if output := remaining.pop(f"{path}.{len(blocks)}", None):
        return MedusaHead(tuple(blocks), _output_weight(output, spec, vocab_size))
    return MedusaHead(tuple(blocks), None) if blocks else None


def _output_weight(saved: SavedModule, spec: ModelSpec, vocab_size: int) -> Tensor:
    """Return a head's output weight, cropped or padded to the base's vocabulary.

    Drafts are checked against the model, so never drafting an added token changes no result.
    """
    saved.allow_only(frozenset((TensorKind.WEIGHT,)))
    weight = saved.tensors[TensorKind.WEIGHT]
    if vocab_size != spec.vocab_size and weight.shape == (vocab_size, spec.hidden_size):
        return pad(weight.tensor(), (0, 0, 0, spec.vocab_size - vocab_size))
    return saved.tensor(TensorKind.WEIGHT, spec.vocab_size, spec.hidden_size)
