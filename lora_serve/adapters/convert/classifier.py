"""PEFT's `SEQ_CLS` adapters: a `score` linear in place of the head, and what its outputs mean."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lora_serve.adapters import limits
from lora_serve.adapters.convert.saved_module import SavedModule
from lora_serve.adapters.peft.keys import COPIES, SCORE, ModuleTensors, TensorKind
from lora_serve.adapters.storage.files import MODEL_CONFIG
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import AdapterError
from lora_serve.identity import Activation, Classifier

_ACTIVATIONS: dict[str, Activation] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "none",
}


def score_weight(stored: StoredAdapter) -> Tensor | None:
    """Return a classifier's [num_labels, hidden_size], and None for any other adapter."""
    return stored.modules[SCORE][TensorKind.WEIGHT].tensor() if stored.classifier else None


def as_classifier(stored: StoredAdapter, config: dict[str, Any], spec: ModelSpec) -> StoredAdapter:
    """Complete an adapter that has a `score`. `config` is the config.json beside it, or empty."""
    num_labels = _count_labels(stored, spec)
    classifier = Classifier(
        num_labels=num_labels,
        labels=_read_labels(config.get("id2label"), num_labels),
        activation=_read_activation(config.get("problem_type"), num_labels),
        pad_token_id=_read_pad_token_id(config, spec),
    )
    score: ModuleTensors = {TensorKind.WEIGHT: stored.modules[SCORE][TensorKind.WEIGHT]}
    return replace(stored, modules={**stored.modules, SCORE: score}, classifier=classifier)


def _count_labels(stored: StoredAdapter, spec: ModelSpec) -> int:
    """Check the `score` linear by its shape, and return the number of its outputs."""
    saved = SavedModule.of(stored, SCORE)
    if not saved.has(TensorKind.WEIGHT):
        raise AdapterError(
            f"{SCORE}.weight is missing, and the base model has no such head; train with "
            'task_type="SEQ_CLS", which saves it'
        )
    saved.allow_only(COPIES)  # PEFT may also save the random weight that it started from.
    shape = saved.tensors[TensorKind.WEIGHT].shape
    num_labels = shape[0] if shape else 1
    saved.check_shape(TensorKind.WEIGHT, num_labels, spec.hidden_size)
    if num_labels > limits.LABELS:
        raise AdapterError(
            f"{SCORE} has {num_labels:,} labels, over the limit of {limits.LABELS:,}"
        )
    if spec.key_map.head in stored.modules:
        raise AdapterError(f"it has both {SCORE} and {spec.key_map.head}, and no model runs both")
    return num_labels


def _read_labels(id2label: Any, num_labels: int) -> tuple[str, ...]:
    if not id2label:
        return ()
    ids = [str(label_id) for label_id in range(num_labels)]
    if not isinstance(id2label, dict) or id2label.keys() != set(ids):
        raise AdapterError(
            f"{MODEL_CONFIG}: id2label must name each of the {num_labels} outputs of {SCORE}, "
            'as in {"0": "safe", "1": "unsafe"}'
        )
    # A data set's labels may be numbers, which transformers saves as they are.
    if not all(isinstance(name, str | int | float) for name in id2label.values()):
        raise AdapterError(f"{MODEL_CONFIG}: the names in id2label must be texts")
    labels = tuple(str(id2label[label_id]) for label_id in ids)
    try:
        num_bytes = len("".join(labels).encode())
    except UnicodeEncodeError:
        raise AdapterError(f"{MODEL_CONFIG}: id2label is not valid Unicode text") from None
    if num_bytes > limits.LABEL_BYTES:
        raise AdapterError(
            f"{MODEL_CONFIG}: the names in id2label have {num_bytes:,} bytes, "
            f"over the limit of {limits.LABEL_BYTES:,}"
        )
    return labels


def _read_activation(problem_type: Any, num_labels: int) -> Activation:
    """Choose as vLLM does. The softmax of one label would always be 1."""
    if problem_type not in (None, *_ACTIVATIONS):
        raise AdapterError(
            f"{MODEL_CONFIG}: problem_type is {problem_type!r:.80}, "
            f"and must be one of: {', '.join(_ACTIVATIONS)}"
        )
    activation = _ACTIVATIONS.get(problem_type, "softmax")
    return "sigmoid" if activation == "softmax" and num_labels == 1 else activation


def _read_pad_token_id(config: dict[str, Any], spec: ModelSpec) -> int | None:
    """Return the trainer's padding token if its config was saved, and otherwise the base's."""
    decoder = config.get("text_config")
    settings = decoder if isinstance(decoder, dict) else config
    token_id = settings.get("pad_token_id", spec.pad_token_id)
    if token_id is not None and not (type(token_id) is int and abs(token_id) < 2**31):
        raise AdapterError(f"{MODEL_CONFIG}: pad_token_id must be a token id or null")
    return token_id
