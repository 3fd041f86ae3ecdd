"""`lora-serve check`: what an adapter is, or why it cannot be served."""

import importlib.util
import re
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lora_serve.adapters.convert.adapter import features
from lora_serve.adapters.peft.keys import MEDUSA
from lora_serve.adapters.peft.known_faults import known_peft_fault
from lora_serve.adapters.reader import Validated, read_adapter
from lora_serve.adapters.storage.fetch import fetch
from lora_serve.adapters.storage.files import LORA_CONFIG
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.errors import ConfigError, LoraServeError

TOLERANCE = 1e-3
_TEXT = "The lighthouse keeper counted 42 ships, then wrote:\n\ndef tally(ships):\n    return len(ships)"
_ALTERNATIVES = 5

Line = tuple[str, str]
"""A label and its value."""
Logprobs = dict[tuple[int, int], float]
"""By position and token."""


class ComparisonError(LoraServeError):
    """The adapter can be served, but PEFT does not confirm the result. `summary` is the whole report."""

    summary = ""


@dataclass(frozen=True, slots=True)
class _Subject:
    """An adapter and the model that it is checked on."""

    config: EngineConfig
    spec: ModelSpec
    model_folder: Path
    folder: Path
    validated: Validated


def check(model: str, adapter: str, against_peft: bool = False, **options: Any) -> str:
    """Summarise an adapter that can be served with the engine's `options`, or raise a `LoraServeError`."""
    if against_peft and importlib.util.find_spec("peft") is None:
        raise ConfigError("--against-peft needs PEFT: pip install 'lora-serve[peft]'")
    config = EngineConfig.parse({"model": model, **options})
    base = ModelLocation.find(model)
    failure = None
    with fetch(adapter) as folder:
        model_folder = base.folder(weights=True)
        checkpoint = Checkpoint(model_folder, base.spec)
        validated = read_adapter(folder, checkpoint, model_folder, config.ignore_adapter_settings)
        lines = list(_describe(validated, checkpoint).items())
        lines += [("warning", warning) for warning in validated.warnings]
        if against_peft:
            comparison, failure = _compare(
                _Subject(config, base.spec, model_folder, folder, validated)
            )
            lines += comparison
    summary = "\n".join(f"{label:<12}{value}" for label, value in lines if value)
    if failure:
        error = ComparisonError(failure)
        error.summary = summary
        raise error
    return summary


def _describe(validated: Validated, checkpoint: Checkpoint) -> dict[str, str]:
    info, adapter, source = validated.info, validated.adapter, validated.source
    kinds = ["LoRA"] * bool(source.scales) + features(source, adapter, checkpoint)
    paths = [path for path in source.modules if not path.startswith(MEDUSA)]
    heads = adapter.medusa_heads
    resized = info.vocab_size != checkpoint.spec.vocab_size
    return {
        "kind": ", ".join(kinds[1:] if kinds[:2] == ["LoRA", "DoRA"] else kinds),
        "ranks": _distinct(
            len(update.factors.a) for update in adapter.updates.values() if update.factors
        ),
        "scales": _distinct(source.scales.values()),
        "modules": _count_by_name(paths),
        "medusa": f"{len(heads)} heads, version {2 if heads[0].output is None else 1}"
        if heads
        else "",
        "vocabulary": f"{info.vocab_size} tokens (base: {checkpoint.spec.vocab_size})"
        if resized
        else "",
        "end tokens": _distinct(info.eos_token_ids),
        "bytes": f"{len(validated.packed):,} stored; {2 * info.num_parameters:,} served in 16 bits",
        "summable": "no" if info.unsummable else "yes",
        "digest": info.digest,
    }


def _distinct(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.7g}" for number in sorted(set(numbers)))


def _count_by_name(paths: list[str]) -> str:
    names = [re.sub(r".*\.\d+\.|^(model|transformer)\.", "", path) for path in paths]
    return ", ".join(f"{name} ({names.count(name)})" for name in sorted(set(names)))


def _compare(subject: _Subject) -> tuple[list[Line], str | None]:
    """Score one text on both sides. Return the report, and the failure unless PEFT is the one at fault."""
    tokens = _sample_tokens(subject)
    exact = _served_logprobs(subject, tokens, "float32")
    try:
        with warnings.catch_warnings(action="ignore"):
            vocab_size = subject.validated.info.vocab_size
            base, adapted = _peft_logprobs(subject.model_folder, subject.folder, tokens, vocab_size)
    except Exception as error:  # PEFT has no error class of its own
        reason = " ".join(str(error).split())[:300]
        lines = [
            ("PEFT", f"cannot load it, so nothing was compared ({type(error).__name__}: {reason})")
        ]
        return _excuse(subject, lines, "PEFT cannot load the adapter, so nothing was compared")

    difference = _largest_difference(exact, adapted)
    effect = _largest_difference({at: base[at].item() for at in exact}, adapted)
    verdict = "within" if difference <= TOLERANCE else "OVER"
    lines = [
        ("PEFT", f"log-probabilities differ by at most {difference:.1e}, {verdict} {TOLERANCE:g}"),
        ("effect", f"in PEFT the adapter moves them by up to {effect:.2g}"),
    ]
    if verdict == "OVER":
        return _excuse(
            subject, lines, f"in float32 the adapter differs from PEFT by {difference:.1e}"
        )

    dtype = _served_dtype(subject)
    if dtype != "float32":
        rounded = _largest_difference(_served_logprobs(subject, tokens, dtype), adapted)
        lines.append(
            ("as served", f"in {dtype} they differ from PEFT's float32 by at most {rounded:.1e}")
        )
    return lines, None


def _excuse(subject: _Subject, lines: list[Line], failure: str) -> tuple[list[Line], str | None]:
    if fault := known_peft_fault(subject.folder, subject.spec):
        return [*lines, ("note", f"PEFT is known to be wrong here: {fault}")], None
    return lines, failure


def _largest_difference(logprobs: Logprobs, reference: torch.Tensor) -> float:
    """NaN if any difference is."""
    differences = [logprob - reference[at].item() for at, logprob in logprobs.items()]
    return torch.tensor(differences).abs().max().item()


def _served_dtype(subject: _Subject) -> str:
    from lora_serve.worker.settings import choose_device, choose_dtype

    dtype = choose_dtype(subject.config, subject.spec, choose_device(subject.config))
    return str(dtype).removeprefix("torch.")


def _sample_tokens(subject: _Subject) -> list[int]:
    """A text, after some of the tokens that the adapter trains or adds."""
    from lora_serve.text.tokenizer import Tokenizer

    size = subject.validated.info.vocab_size
    trained = [token for ids in subject.validated.source.token_ids.values() for token in ids[:4]]
    added = range(subject.spec.vocab_size, size)[:4]
    text = [token for token in Tokenizer(subject.model_folder).encode(_TEXT) if token < size]
    return [*trained, *added, *text][: subject.spec.max_position_embeddings - 1]


def _served_logprobs(subject: _Subject, tokens: list[int], dtype: str) -> Logprobs:
    """Of each of the tokens, and of its likeliest alternatives."""
    from lora_serve import LLM, SamplingParams

    # Room to spare for this adapter and this text, leaving the rest of the memory to PEFT.
    kv_bytes = 32 * (len(tokens) + 256) * subject.spec.num_layers * subject.spec.hidden_size
    options = subject.config.model_dump(exclude={"model"}, exclude_unset=True) | {
        "dtype": dtype,
        "pool_memory": 4 * (8 * subject.validated.info.num_parameters + kv_bytes) + (64 << 20),
        "max_model_len": len(tokens) + 1,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 128,
    }
    with LLM(subject.model_folder, **options) as llm:
        params = SamplingParams(max_tokens=0, prompt_logprobs=_ALTERNATIVES)
        (scored,) = llm.generate([tokens], params, subject.folder)
    return {
        (position, token_id): logprob
        for position, token in enumerate(scored.prompt_logprobs)
        for token_id, logprob in ((token.id, token.logprob), *token.top)
        if logprob is not None
    }


@torch.no_grad()
def _peft_logprobs(
    model_folder: Path, folder: Path, tokens: Sequence[int], vocab_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Without the adapter and with it, each [tokens, vocabulary]."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    def score(model: torch.nn.Module) -> torch.Tensor:
        return model.eval()(input_ids=torch.tensor([tokens])).logits[0].log_softmax(dim=-1)

    model = AutoModelForCausalLM.from_pretrained(
        model_folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    if vocab_size != model.config.vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    base = score(model)
    if not (folder / LORA_CONFIG).exists():  # Medusa heads alone change no result
        return base, base
    with tempfile.TemporaryDirectory() as links:
        # PEFT would look on the Hub for weights that are saved as model.safetensors.
        names = {
            name: name for name in (LORA_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
        }
        if not any((folder / name).exists() for name in list(names)[1:]):
            names["adapter_model.safetensors"] = "model.safetensors"
        for link, name in names.items():
            Path(links, link).symlink_to((folder / name).absolute())
        return base, score(PeftModel.from_pretrained(model, links))
