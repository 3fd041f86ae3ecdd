"""The updates of the modules that have a row for each token or position: the embeddings and the head."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_serve.adapters.canonical import Factors, ReplacedRows, Update
from lora_serve.adapters.convert.linear import (
    dora_gain,
    merged,
    row_blocks,
    take_copy,
    take_factors,
)
from lora_serve.adapters.peft.keys import ModuleTensors, Part
from lora_serve.adapters.storage.stored_adapter import StoredAdapter, allow_only, take
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

EMBEDDING, POSITIONS, HEAD = Site(Role.EMBEDDING), Site(Role.POSITIONS), Site(Role.HEAD)
_LOOKUP = frozenset((Part.A, Part.B, Part.MAGNITUDE, Part.WEIGHT, Part.BASE_WEIGHT, Part.TOKENS))
# Trimming drops padding rows. An adapter that lacks more was made for other tokens.
_LEAST_VOCABULARY_KEPT = 0.9


class _Side(NamedTuple):
    path: str
    parts: ModuleTensors
    scale: float
    token_ids: list[int]


def table_paths(spec: ModelSpec) -> dict[Site, str]:
    tables = EMBEDDING, POSITIONS, HEAD
    return {
        module.sites[0]: path for path, module in spec.modules.items() if module.sites[0] in tables
    }


def table_updates(source: StoredAdapter, base: Weights) -> tuple[dict[Site, Update], int]:
    """The updates, and the size of the adapter's vocabulary."""
    sides = {
        site: _Side(
            path,
            source.modules.get(path, {}),
            source.scales.get(path, 0),
            source.token_ids.get(path, []),
        )
        for site, path in table_paths(base.spec).items()
    }
    for side in sides.values():
        if Part.A in side.parts and Part.TOKENS in side.parts:
            raise AdapterError(
                f"{side.path} has both LoRA and trainable_token_indices; train it with one"
            )
    vocab_size = vocabulary_size(source.modules, base.spec)
    if not any(_vocabulary_axes(source.modules, table_paths(base.spec))):
        # Added tokens that are all trainable need no saved table, and then only their ids show them.
        trained = [token for site in (EMBEDDING, HEAD) for token in sides[site].token_ids]
        vocab_size = max(vocab_size, max(trained, default=0) + 1)
    if base.spec.tie_word_embeddings:
        sides[EMBEDDING], sides[HEAD] = _tie(sides[EMBEDDING], sides[HEAD], base.spec, vocab_size)
    updates = {}
    for site, side in sides.items():
        weight = base.dense(site)
        length = len(weight) if site == POSITIONS else vocab_size
        update = (_head_update if site == HEAD else _lookup_update)(side, weight, length)
        if any(value is not None for value in (update.factors, update.rows)):
            updates[site] = update
    return updates, vocab_size


def vocabulary_size(modules: Mapping[str, ModuleTensors], spec: ModelSpec) -> int:
    """Resizing leaves no trace in the config, so the tensors decide."""
    sizes = dict(_vocabulary_axes(modules, table_paths(spec)))
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{key} has {size}" for key, size in sizes.items())
        raise AdapterError(f"the tensors disagree on the number of tokens: {listed}")
    size = next(iter(sizes.values()), spec.vocab_size)
    if size < _LEAST_VOCABULARY_KEPT * spec.vocab_size:
        raise AdapterError(
            f"{min(sizes)} has {size} tokens and the base model {spec.vocab_size}; "
            "was it trained on another model?"
        )
    return size


def _vocabulary_axes(
    modules: Mapping[str, ModuleTensors], paths: dict[Site, str]
) -> Iterator[tuple[str, int]]:
    for site, factor, axis in (EMBEDDING, Part.A, 1), (HEAD, Part.B, 0):
        for part, along in (factor, axis), (Part.WEIGHT, 0), (Part.BASE_WEIGHT, 0):
            if (raw := modules.get(paths[site], {}).get(part)) and len(raw.shape) == 2:
                yield f"{paths[site]}.{part}", raw.shape[along]


def _tie(embedding: _Side, head: _Side, spec: ModelSpec, vocab_size: int) -> tuple[_Side, _Side]:
    """The two sides are adapted separately, but for what is written into the weight that they share."""
    # transformers keeps two different tables apart only until they are resized.
    is_tied_by_resizing = spec.has_separate_head and vocab_size != spec.vocab_size
    if spec.is_head_tied or is_tied_by_resizing:
        embedding, head = _share_copy(embedding, head)
    if is_tied_by_resizing and head.parts.keys().isdisjoint((Part.WEIGHT, Part.BASE_WEIGHT)):
        raise AdapterError(
            f"resizing the vocabulary tied {head.path} to the embedding, as the base model's config says "
            "but its weights do not; save the adapter with save_embedding_layers=True"
        )
    return embedding, _share_tokens(embedding, head)


def _share_copy(embedding: _Side, head: _Side) -> tuple[_Side, _Side]:
    copies = [
        side.parts[Part.BASE_WEIGHT] for side in (embedding, head) if Part.BASE_WEIGHT in side.parts
    ]
    if len(copies) == 2 and copies[0] != copies[1]:
        raise AdapterError(
            f"{embedding.path} and {head.path} are saved with different weights, but the base model ties "
            "them; list both in modules_to_save if they were trained apart"
        )
    shared: ModuleTensors = {Part.BASE_WEIGHT: copies[0]} if copies else {}
    return embedding._replace(parts=embedding.parts | shared), head._replace(
        parts=head.parts | shared
    )


def _share_tokens(embedding: _Side, head: _Side) -> _Side:
    """Give a tied head the embedding's trainable tokens, unless it has its own. PEFT saves them once."""
    if Part.TOKENS not in embedding.parts or Part.TOKENS in head.parts:
        return head
    if Part.WEIGHT in head.parts or Part.MAGNITUDE in head.parts:
        raise AdapterError(
            f"trainable_token_indices reach the tied {head.path}, which has DoRA or is in modules_to_save; "
            "PEFT cannot run that either"
        )
    parts = head.parts | {Part.TOKENS: embedding.parts[Part.TOKENS]}
    return head._replace(parts=parts, token_ids=embedding.token_ids)


def _lookup_update(side: _Side, weight: Tensor, length: int) -> Update:
    allow_only(side.path, side.parts, _LOOKUP)
    table, rows = _replace_rows(side, weight, length)
    factors = take_factors(side.path, side.parts, side.scale, length, weight.shape[1])
    return Update(factors, _gain(side, table.t(), factors), rows=rows)


def _head_update(side: _Side, weight: Tensor, length: int) -> Update:
    allow_only(side.path, side.parts, _LOOKUP | {Part.LORA_BIAS})
    table, rows = _replace_rows(side, weight, length)
    factors = take_factors(side.path, side.parts, side.scale, weight.shape[1], length)
    if not factors:
        return Update(rows=rows)
    gain, bias, added = _gain(side, table, factors), None, length - len(weight)
    if Part.LORA_BIAS in side.parts:
        if added > 0:
            raise AdapterError(
                f"lora_bias on {side.path} cannot be served together with added tokens"
            )
        bias = pad(
            side.scale * take(side.path, side.parts, Part.LORA_BIAS, length).float(), (0, -added)
        )
    if rows and added > 0:
        new = slice(len(weight), length)
        new_factors = Factors(factors.a, factors.b[new], factors.scale)
        final = merged(rows.values[-added:], new_factors, slice(None))
        if gain is not None:
            final *= gain[new, None]
        rows = ReplacedRows(rows.ids, torch.cat([rows.values[:-added].float(), final]))
    if added:  # a negative width crops
        factors = Factors(factors.a, pad(factors.b, (0, 0, 0, -added)), factors.scale)
        gain = None if gain is None else pad(gain, (0, -added), value=1.0)
    return Update(factors, gain, bias, rows)


def _gain(side: _Side, weight: Tensor, factors: Factors | None) -> Tensor | None:
    if not factors or Part.MAGNITUDE not in side.parts:
        return None
    return dora_gain(
        side.path, take(side.path, side.parts, Part.MAGNITUDE, len(weight)), weight, factors
    )


def _replace_rows(side: _Side, weight: Tensor, length: int) -> tuple[Tensor, ReplacedRows | None]:
    """The table that any factors act on, and the rows in which the adapter differs from the base."""
    table = take_copy(side.path, side.parts, length, weight.shape[1])
    if table is not None:
        kept = min(length, len(weight))
        ids = torch.cat([_changed_rows(table[:kept], weight[:kept]), torch.arange(kept, length)])
        rows = ReplacedRows(ids, table if len(ids) == length else table[ids])
    elif len({token for token in side.token_ids if len(weight) <= token < length}) < length - len(
        weight
    ):
        raise AdapterError(
            f"the adapter has {length} tokens and the base model {len(weight)}, but the new rows of "
            f"{side.path} were not saved; save it with save_embedding_layers=True, "
            "or list every new token in trainable_token_indices"
        )
    else:
        table, rows = weight[:length], ReplacedRows(torch.arange(0), weight[:0])
    if Part.TOKENS in side.parts:
        rows = _with_trainable_tokens(side, rows, length)
    return table, rows if len(rows.ids) else None


def _with_trainable_tokens(side: _Side, rows: ReplacedRows, length: int) -> ReplacedRows:
    if max(side.token_ids) >= length or len(set(side.token_ids)) < len(side.token_ids):
        raise AdapterError(
            f"trainable_token_indices must be distinct and below the vocabulary's {length}"
        )
    ids = torch.tensor(side.token_ids)
    values = take(side.path, side.parts, Part.TOKENS, len(ids), rows.values.shape[1])
    others = ~torch.isin(rows.ids, ids)
    all_ids, order = torch.cat([rows.ids[others], ids]).sort()
    return ReplacedRows(all_ids, torch.cat([rows.values[others], values])[order])


def _changed_rows(saved: Tensor, weight: Tensor) -> Tensor:
    changed = torch.cat([(saved[rows] != weight[rows]).any(dim=1) for rows in row_blocks(weight)])
    return changed.nonzero()[:, 0]
