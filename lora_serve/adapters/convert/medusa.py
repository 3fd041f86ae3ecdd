"""Medusa heads. They are counted from the tensors, since some published configs are wrong."""

from collections.abc import Mapping
from itertools import count

from torch.nn.functional import pad

from lora_serve.adapters.canonical import MedusaHead
from lora_serve.adapters.peft.keys import MEDUSA, ModuleTensors, Part
from lora_serve.adapters.storage.stored_adapter import allow_only, take
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import AdapterError


def medusa_heads(
    modules: Mapping[str, ModuleTensors], spec: ModelSpec, vocab_size: int
) -> tuple[MedusaHead, ...]:
    """`modules` are all those under `MEDUSA`, and `vocab_size` is the adapter's."""
    left = dict(modules)
    heads: list[MedusaHead] = []
    while f"{MEDUSA}.{len(heads)}.0.linear" in left or f"{MEDUSA}.{len(heads)}.0" in left:
        heads.append(_take_head(f"{MEDUSA}.{len(heads)}", left, spec, vocab_size))
    if left:
        raise AdapterError(
            f"{min(left)} belongs to no Medusa head; heads and blocks count up from 0"
        )
    if len({(len(head.blocks), head.output is None) for head in heads}) > 1:
        raise AdapterError("the Medusa heads differ in their layers; some tensors are missing")
    return tuple(heads)


def _take_head(
    head: str, left: dict[str, ModuleTensors], spec: ModelSpec, vocab_size: int
) -> MedusaHead:
    hidden, blocks = spec.hidden_size, []
    for index in count():
        if (parts := left.pop(path := f"{head}.{index}.linear", None)) is None:
            break
        allow_only(path, parts, frozenset((Part.WEIGHT, Part.BIAS)))
        blocks.append(
            (take(path, parts, Part.WEIGHT, hidden, hidden), take(path, parts, Part.BIAS, hidden))
        )
    if (parts := left.pop(path := f"{head}.{len(blocks)}", None)) is None:
        return MedusaHead(tuple(blocks), None)
    allow_only(path, parts, frozenset((Part.WEIGHT,)))
    rows = vocab_size if parts[Part.WEIGHT].shape == (vocab_size, hidden) else spec.vocab_size
    output = take(path, parts, Part.WEIGHT, rows, hidden)
    # Drafts are checked against the model, so never drafting an added token changes no result.
    fitted = output if rows == spec.vocab_size else pad(output, (0, 0, 0, spec.vocab_size - rows))
    return MedusaHead(tuple(blocks), fitted)
