"""`lora-serve check`: says what an adapter is, or why it cannot be served."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from lora_serve.adapters.convert.summing import features
from lora_serve.adapters.peft.keys import MEDUSA
from lora_serve.adapters.peft.naming import Skipped
from lora_serve.adapters.reader import ValidatedAdapter, read_adapter
from lora_serve.adapters.storage.fetch import fetch
from lora_serve.adapters.storage.files import MODEL_CONFIG
from lora_serve.adapters.training_base import ServedBase, describe_mismatch
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.checkpoint.weights import Checkpoint, Weights
from lora_serve.commands.peft_comparison import Line, Subject, compare_with_peft
from lora_serve.config import EngineConfig
from lora_serve.errors import ConfigError, LoraServeError
from lora_serve.identity import Classifier

_NUM_SHOWN_LABELS = 8


class ComparisonError(LoraServeError):
    """The adapter can be served, but PEFT does not confirm the result."""

    summary = ""
    """The whole report."""


def check(model: str, adapter: str, against_peft: bool = False, **options: Any) -> str:
    """Summarise an adapter, or raise if it cannot be served with the engine's `options`."""
    if against_peft and importlib.util.find_spec("peft") is None:
        raise ConfigError("--against-peft needs PEFT: pip install 'lora-serve[peft]'")
    config = EngineConfig.parse({"model": model, **options})
    base = ModelLocation.find(model)
    config.check_against(base.spec)
    served = ServedBase(model, base.spec.quantization_scheme, config.quantization)
    failure = None
    with fetch(adapter) as folder:
        model_folder = base.folder(weights=True)
        checkpoint = Checkpoint(model_folder, base.spec)
        validated = read_adapter(folder, checkpoint, model_folder, config.ignore_adapter_settings)
        lines = _describe(validated, checkpoint)
        if mismatch := describe_mismatch(validated.info.trained_on, served):
            lines.append(Line("warning", mismatch))
        if against_peft:
            subject = Subject(config, checkpoint, model_folder, folder, validated)
            comparison = compare_with_peft(subject)
            lines += comparison.lines
            failure = comparison.failure

    summary = "\n".join(f"{line.label:<12}{line.value}" for line in lines if line.value)
    if failure:
        error = ComparisonError(failure)
        error.summary = summary
        raise error
    return summary


def _describe(validated: ValidatedAdapter, base: Weights) -> list[Line]:
    """Make the report's lines on the adapter itself. Those that do not apply have no value."""
    info = validated.info
    stored = validated.stored
    adapter = validated.adapter

    kinds = features(stored, adapter, base)
    if stored.scales and "DoRA" not in kinds:
        kinds.insert(0, "LoRA")
    ranks = [len(update.factors.a) for update in adapter.updates.values() if update.factors]
    paths = [path for path in stored.modules if not path.startswith(MEDUSA)]
    medusa = ""
    if heads := adapter.medusa_heads:
        version = 2 if heads[0].output is None else 1
        medusa = f"{len(heads)} heads, version {version}"
    vocabulary = ""
    if info.vocab_size != base.spec.vocab_size:
        vocabulary = f"{info.vocab_size} tokens (base: {base.spec.vocab_size})"
    size = f"{len(validated.stored_bytes):,} stored; {2 * info.num_parameters:,} served in 16 bits"

    return [
        Line("kind", ", ".join(kinds)),
        Line("ranks", _distinct(ranks)),
        Line("scales", _distinct(stored.scales.values())),
        Line("modules", _count_by_name(paths, base.spec)),
        Line("skipped", _describe_skipped(validated.skipped)),
        Line("medusa", medusa),
        Line("labels", _describe_labels(info.classifier)),
        Line("vocabulary", vocabulary),
        Line("end tokens", _distinct(info.eos_token_ids)),
        Line("bytes", size),
        Line("summable", "no" if info.unsummable else "yes"),
        Line("digest", info.digest),
        *(Line("warning", warning) for warning in validated.warnings),
    ]


def _describe_skipped(skipped: Skipped) -> str:
    counts = {
        "of the vision or audio tower, which text never passes through": skipped.num_in_tower,
        "of keys and values in layers that share another's": skipped.num_unused,
    }
    return "; ".join(f"{count} tensors {place}" for place, count in counts.items() if count)


def _describe_labels(classifier: Classifier | None) -> str:
    if classifier is None:
        return ""
    names = ", ".join(map(repr, classifier.labels[:_NUM_SHOWN_LABELS]))
    if not names:
        names = f"unnamed; give id2label in a {MODEL_CONFIG} beside it"
    elif classifier.num_labels > _NUM_SHOWN_LABELS:
        names += ", ..."
    return f"{classifier.num_labels} ({names}), activation: {classifier.activation}"


def _distinct(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.7g}" for number in sorted(set(numbers)))


def _count_by_name(paths: list[str], spec: ModelSpec) -> str:
    """Count modules by their name within a layer or an expert, as in `attn.c_attn (12)`."""
    trunk = f"{spec.key_map.trunk}."
    counts = Counter(re.sub(r".*\.\d+\.", "", path.removeprefix(trunk)) for path in paths)
    return ", ".join(f"{name} ({counts[name]})" for name in sorted(counts))
