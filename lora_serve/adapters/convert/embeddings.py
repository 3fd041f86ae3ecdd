"""Converts the modules that have a row for each token or position: the embeddings and the head."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_serve.adapters.canonical import Factors, ReplacedRows, Update
from lora_serve.adapters.convert.linear import dora_gain, merge_rows, row_blocks
from lora_serve.adapters.convert.saved_module import SavedModule
from lora_serve.adapters.peft.keys import COPIES, FACTORS, ModuleTensors, TensorKind
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError

EMBEDDING = Site(Role.EMBEDDING)
POSITIONS = Site(Role.POSITIONS)
HEAD = Site(Role.HEAD)
PER_LAYER_EMBEDDING = Site(Role.PER_LAYER_EMBEDDING)
TOKEN_EMBEDDINGS = (EMBEDDING, PER_LAYER_EMBEDDING)
EMBEDDING_SITES = (*TOKEN_EMBEDDINGS, POSITIONS, HEAD)

_LOOKUP_KINDS = FACTORS | COPIES | {TensorKind.MAGNITUDE, TensorKind.TOKENS}
# For each tensor that has an axis for the tokens, which axis that is.
_TOKEN_AXES = {
    EMBEDDING: {TensorKind.A: 1, TensorKind.WEIGHT: 0, TensorKind.BASE_WEIGHT: 0},
    PER_LAYER_EMBEDDING: {TensorKind.A: 1, TensorKind.WEIGHT: 0, TensorKind.BASE_WEIGHT: 0},
    HEAD: {TensorKind.B: 0, TensorKind.WEIGHT: 0, TensorKind.BASE_WEIGHT: 0},
}
# Trimming drops padding rows. An adapter that lacks more was made for other tokens.
_LEAST_VOCABULARY_KEPT = 0.9


def embedding_paths(spec: ModelSpec) -> dict[Site, str]:
    """Return the paths of those of `EMBEDDING_SITES` that the model has."""
    return {site: spec.key_map.path(site) for site in EMBEDDING_SITES if site in spec.sites}


def embedding_updates(stored: StoredAdapter, base: Weights) -> tuple[dict[Site, Update], int]:
    """Return the updates of the embeddings and the head, and the adapter's vocabulary size."""
    spec = base.spec
    saved = {site: SavedModule.of(stored, path) for site, path in embedding_paths(spec).items()}
    for module in saved.values():
        if module.has(TensorKind.A) and module.has(TensorKind.TOKENS):
            raise AdapterError(
                f"{module.path} has both LoRA and trainable_token_indices; train it with one"
            )

    vocab_size = find_vocab_size(stored.modules, spec)
    if not any(_token_counts(stored.modules, spec)):
        # Added tokens that are all trainable need no saved weight. Only their ids show them then.
        trained_ids = [
            token_id for site in saved.keys() & _TOKEN_AXES for token_id in saved[site].token_ids
        ]
        vocab_size = max(vocab_size, max(trained_ids, default=0) + 1)
    if stored.classifier:
        del saved[HEAD]  # It never runs, so it needs no rows for added tokens.
    elif spec.tie_word_embeddings:
        saved[EMBEDDING], saved[HEAD] = _tie(saved[EMBEDDING], saved[HEAD], spec, vocab_size)

    updates = {}
    for site, module in saved.items():
        if site in _TOKEN_AXES:
            _require_added_rows(site, module, spec.vocab_size, vocab_size)
        if not module.tensors:
            continue  # Reading a quantised head takes seconds.
        base_weight = base.dense(site)
        if site == HEAD:
            update = _head_update(module, base_weight, vocab_size)
        else:
            num_rows = vocab_size if site in TOKEN_EMBEDDINGS else len(base_weight)
            update = _lookup_update(module, base_weight, num_rows)
        if update.factors or update.rows:
            updates[site] = update
    return updates, vocab_size


def find_vocab_size(modules: Mapping[str, ModuleTensors], spec: ModelSpec) -> int:
    """Read the adapter's vocabulary size from its shapes: resizing leaves no trace in a config."""
    counts = dict(_token_counts(modules, spec))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{key} has {count}" for key, count in counts.items())
        raise AdapterError(f"the tensors disagree on the number of tokens: {listed}")
    vocab_size = next(iter(counts.values()), spec.vocab_size)
    if vocab_size < _LEAST_VOCABULARY_KEPT * spec.vocab_size:
        raise AdapterError(
            f"{min(counts)} has {vocab_size} tokens and the base model {spec.vocab_size}; "
            "was it trained on another model?"
        )
    return vocab_size


def _token_counts(
    modules: Mapping[str, ModuleTensors], spec: ModelSpec
) -> Iterator[tuple[str, int]]:
    """Yield the key of each tensor that has an axis for the tokens, and that axis's length."""
    for site, path in embedding_paths(spec).items():
        for kind, axis in _TOKEN_AXES.get(site, {}).items():
            raw = modules.get(path, {}).get(kind)
            if raw and len(raw.shape) == 2:
                yield f"{path}.{kind}", raw.shape[axis]


def _tie(
    embedding: SavedModule, head: SavedModule, spec: ModelSpec, vocab_size: int
) -> tuple[SavedModule, SavedModule]:
    """Give both sides of a tied weight what PEFT writes into that weight itself.

    That is a copy of the base's weight, and trainable tokens. All else adapts one side only.
    """
    # transformers keeps two different weights apart only until they are resized.
    is_tied_by_resizing = spec.has_separate_head and vocab_size != spec.vocab_size
    if spec.is_head_tied or is_tied_by_resizing:
        embedding, head = _share_base_weight(embedding, head)
    if is_tied_by_resizing and COPIES.isdisjoint(head.tensors):
        raise AdapterError(
            f"resizing the vocabulary tied {head.path} to the embedding, as the base model's "
            "config says but its weights do not; save the adapter with save_embedding_layers=True"
        )
    return embedding, _share_tokens(embedding, head)


def _share_base_weight(
    embedding: SavedModule, head: SavedModule
) -> tuple[SavedModule, SavedModule]:
    embedding_copy = embedding.tensors.get(TensorKind.BASE_WEIGHT)
    head_copy = head.tensors.get(TensorKind.BASE_WEIGHT)
    if embedding_copy and head_copy and embedding_copy != head_copy:
        raise AdapterError(
            f"{embedding.path} and {head.path} are saved with different weights, but the base "
            "model ties them; list both in modules_to_save if they were trained apart"
        )
    if copy := embedding_copy or head_copy:
        embedding = embedding._replace(tensors=embedding.tensors | {TensorKind.BASE_WEIGHT: copy})
        head = head._replace(tensors=head.tensors | {TensorKind.BASE_WEIGHT: copy})
    return embedding, head


def _share_tokens(embedding: SavedModule, head: SavedModule) -> SavedModule:
    """Give a tied head the embedding's trainable tokens, which PEFT saves once, if it has none."""
    if not embedding.has(TensorKind.TOKENS) or head.has(TensorKind.TOKENS):
        return head
    if head.has(TensorKind.WEIGHT) or head.has(TensorKind.MAGNITUDE):
        raise AdapterError(
            f"trainable_token_indices reach the tied {head.path}, which has DoRA or is in "
            "modules_to_save; PEFT cannot run that either"
        )
    tensors = head.tensors | {TensorKind.TOKENS: embedding.tensors[TensorKind.TOKENS]}
    return head._replace(tensors=tensors, token_ids=embedding.token_ids)


def _lookup_update(saved: SavedModule, base_weight: Tensor, num_rows: int) -> Update:
    """Convert a token or position embedding that has `num_rows` in the adapter."""
    saved.allow_only(_LOOKUP_KINDS)
    weight, rows = _replace_rows(saved, base_weight, num_rows)
    factors = saved.factors(in_features=num_rows, out_features=base_weight.shape[1])
    return Update(factors, _dora_gain(saved, weight.t(), factors), rows=rows)


def _head_update(saved: SavedModule, base_weight: Tensor, vocab_size: int) -> Update:
    """Convert the head. Its factors, gain and bias are fitted to the base's vocabulary."""
    saved.allow_only(_LOOKUP_KINDS | {TensorKind.LORA_BIAS})
    base_vocab_size, hidden_size = base_weight.shape
    weight, rows = _replace_rows(saved, base_weight, vocab_size)
    factors = saved.factors(in_features=hidden_size, out_features=vocab_size)
    if not factors:
        return Update(rows=rows)
    gain = _dora_gain(saved, weight, factors)
    num_added = vocab_size - base_vocab_size  # negative for a trimmed vocabulary

    bias = None
    if saved.has(TensorKind.LORA_BIAS):
        if num_added > 0:
            raise AdapterError(
                f"lora_bias on {saved.path} cannot be served together with added tokens"
            )
        bias = saved.scale * saved.tensor(TensorKind.LORA_BIAS, vocab_size).float()
        bias = pad(bias, (0, -num_added))

    if rows and num_added > 0:
        # The rows of added tokens are final, so the factors and the gain are merged into them.
        added = slice(base_vocab_size, vocab_size)
        final = merge_rows(rows.values[-num_added:], factors, added)
        if gain is not None:
            final *= gain[added, None]
        rows = ReplacedRows(rows.ids, torch.cat([rows.values[:-num_added].float(), final]))

    if num_added:  # padding by a negative width crops
        factors = Factors(factors.a, pad(factors.b, (0, 0, 0, -num_added)), factors.scale)
        if gain is not None:
            gain = pad(gain, (0, -num_added), value=1.0)
    return Update(factors, gain, bias, rows)


def _dora_gain(saved: SavedModule, weight: Tensor, factors: Factors | None) -> Tensor | None:
    if not factors or not saved.has(TensorKind.MAGNITUDE):
        return None
    magnitude = saved.tensor(TensorKind.MAGNITUDE, len(weight))
    return dora_gain(saved.path, magnitude, lambda rows: weight[rows], factors)


def _replace_rows(
    saved: SavedModule, base_weight: Tensor, num_rows: int
) -> tuple[Tensor, ReplacedRows | None]:
    """Return the weight that any factors act on, and the rows that differ from the base's."""
    num_base_rows, hidden_size = base_weight.shape
    weight = saved.weight_copy(num_rows, hidden_size)
    if weight is not None:
        num_shared = min(num_rows, num_base_rows)
        changed_ids = _changed_rows(weight[:num_shared], base_weight[:num_shared])
        ids = torch.cat([changed_ids, torch.arange(num_shared, num_rows)])
        rows = ReplacedRows(ids, weight if len(ids) == num_rows else weight[ids])
    else:
        weight = base_weight[:num_rows]
        rows = ReplacedRows(torch.arange(0), base_weight[:0])
    if saved.has(TensorKind.TOKENS):
        rows = _with_trainable_tokens(saved, rows, num_rows)
    return weight, (rows if len(rows.ids) else None)


def _require_added_rows(site: Site, saved: SavedModule, num_base_rows: int, num_rows: int) -> None:
    """Refuse a grown table unless it was saved, or every added token is trainable in it."""
    added_ids = range(num_base_rows, num_rows)
    trained_ids = {token_id for token_id in saved.token_ids if token_id in added_ids}
    if not COPIES.isdisjoint(saved.tensors) or len(trained_ids) >= num_rows - num_base_rows:
        return
    advice = "save it with save_embedding_layers=True"
    if site == PER_LAYER_EMBEDDING:  # which PEFT never saves unasked
        advice = "train it with that table in modules_to_save"
    raise AdapterError(
        f"the adapter has {num_rows} tokens and the base model {num_base_rows}, but the new rows "
        f"of {saved.path} were not saved; {advice}, or list every new token in "
        "trainable_token_indices"
    )


def _with_trainable_tokens(saved: SavedModule, rows: ReplacedRows, num_rows: int) -> ReplacedRows:
    """Add the trainable tokens to `rows`, in place of any with the same ids."""
    if max(saved.token_ids) >= num_rows or len(set(saved.token_ids)) < len(saved.token_ids):
        raise AdapterError(
            f"trainable_token_indices must be distinct and below the vocabulary's {num_rows}"
        )
    trained_ids = torch.tensor(saved.token_ids)
    trained_values = saved.tensor(TensorKind.TOKENS, len(trained_ids), rows.values.shape[1])
    is_kept = ~torch.isin(rows.ids, trained_ids)
    ids, order = torch.cat([rows.ids[is_kept], trained_ids]).sort()
    values = torch.cat([rows.values[is_kept], trained_values])
    return ReplacedRows(ids, values[order])


def _changed_rows(weight: Tensor, base_weight: Tensor) -> Tensor:
    """Return the indices of the rows in which two matrices of one shape differ."""
    blocks = row_blocks(num_rows=len(weight), row_size=weight.shape[1])
    is_changed = torch.cat([(weight[rows] != base_weight[rows]).any(dim=1) for rows in blocks])
    return is_changed.nonzero()[:, 0]
