"""`lora-serve check`: what an adapter is, or why it cannot be served."""

import importlib.util
import re
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from lora_serve.adapters.convert import features
from lora_serve.adapters.files import LORA_CONFIG
from lora_serve.adapters.keys import MEDUSA
from lora_serve.adapters.reader import Validated, read_adapter
from lora_serve.adapters.sources import fetch
from lora_serve.checkpoint.locate import BaseModel
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import ConfigError

TOLERANCE = 1e-3
_TEXT = "The lighthouse keeper counted 42 ships, then wrote:\n\ndef tally(ships):\n    return len(ships)"
_ALTERNATIVES = 5
_SKIPPED = "PEFT did not find all the tensors under their names, and ran without them"


def check(model: str, adapter: str, against_peft: bool = False) -> str:
    """A summary of an adapter that can be served. Any other raises a `LoraServeError` with the reason."""
    if against_peft and importlib.util.find_spec("peft") is None:
        raise ConfigError("--against-peft needs PEFT: pip install 'lora-serve[peft]'")
    base = BaseModel.find(model)
    with fetch(adapter) as folder:
        model_folder = base.folder(weights=True)
        checkpoint = Checkpoint(model_folder, base.spec)
        validated = read_adapter(folder, checkpoint, model_folder)
        lines = _describe(validated, checkpoint)
        if against_peft:
            lines |= _compare(model_folder, folder, validated, base.spec)
    return "\n".join(f"{label:<12}{value}" for label, value in lines.items() if value)


def _describe(validated: Validated, checkpoint: Checkpoint) -> dict[str, str]:
    info, adapter, source = validated.info, validated.adapter, validated.source
    kinds = ["LoRA"] * bool(source.scales) + features(source, adapter, checkpoint)
    paths = [path for path in source.modules if not path.startswith(MEDUSA)]
    heads = adapter.medusa_heads
    resized = info.vocab_size != checkpoint.spec.vocab_size
    return {
        "kind": ", ".join(kinds[1:] if kinds[:2] == ["LoRA", "DoRA"] else kinds),
        "ranks": _distinct(len(update.factors.a) for update in adapter.updates.values() if update.factors),
        "scales": _distinct(source.scales.values()),
        "modules": _count_by_name(paths),
        "medusa": f"{len(heads)} heads, version {2 if heads[0].output is None else 1}" if heads else "",
        "vocabulary": f"{info.vocab_size} tokens (base: {checkpoint.spec.vocab_size})" if resized else "",
        "end tokens": _distinct(info.end_tokens),
        "bytes": f"{len(validated.packed):,} stored; {2 * info.parameters:,} served in 16 bits",
        "summable": "no" if info.unsummable else "yes",
        "digest": info.digest,
    }


def _distinct(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.7g}" for number in sorted(set(numbers)))


def _count_by_name(paths: list[str]) -> str:
    names = [re.sub(r".*\.\d+\.|^(model|transformer)\.", "", path) for path in paths]
    return ", ".join(f"{name} ({names.count(name)})" for name in sorted(set(names)))


def _compare(model_folder: Path, folder: Path, validated: Validated, spec: ModelSpec) -> dict[str, str]:
    """Score one text in float32, on both sides, at each of its tokens and their likeliest alternatives."""
    tokens, served = _served_logprobs(model_folder, folder, validated, spec)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            base, adapted = _peft_logprobs(model_folder, folder, tokens, validated.info.vocab_size)
        except Exception as error:  # PEFT has no error class of its own
            reason = " ".join(str(error).split())[:300]
            return {"PEFT": f"cannot load it, so nothing was compared ({type(error).__name__}: {reason})"}
    difference = max(abs(logprob - adapted[at].item()) for at, logprob in served.items())
    effect = max(abs(adapted[at] - base[at]).item() for at in served)
    verdict = "within" if difference <= TOLERANCE else "OVER"
    skipped = any("missing adapter keys" in str(warning.message).lower() for warning in caught)
    return {
        "PEFT": f"log-probabilities differ by at most {difference:.1e}, {verdict} {TOLERANCE:g}",
        "effect": f"in PEFT the adapter moves them by up to {effect:.2g}",
        "note": _SKIPPED if skipped else "",
    }


def _served_logprobs(
    model_folder: Path, folder: Path, validated: Validated, spec: ModelSpec
) -> tuple[list[int], dict[tuple[int, int], float]]:
    """The tokens, and log-probabilities by position and token."""
    from lora_serve import LLM, SamplingParams
    from lora_serve.text.tokenizer import Tokenizer

    size = validated.info.vocab_size
    trained = [token for ids in validated.source.token_ids.values() for token in ids[:4]]
    text = [token for token in Tokenizer(model_folder).encode(_TEXT) if token < size]
    tokens = [*trained, *range(spec.vocab_size, size)[:4], *text][: spec.max_length - 1]
    # Room to spare for this adapter and this text, leaving the rest of the memory to PEFT.
    pool = 8 * validated.info.parameters + 32 * (len(tokens) + 256) * spec.layers * spec.hidden_size
    options = {"max_model_len": len(tokens) + 1, "max_num_seqs": 1, "max_num_batched_tokens": 128}
    with LLM(model_folder, dtype="float32", pool_memory=4 * pool + (64 << 20), **options) as llm:
        params = SamplingParams(max_tokens=0, prompt_logprobs=_ALTERNATIVES)
        (scored,) = llm.generate([tokens], params, folder)
    return tokens, {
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
        model_folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if vocab_size != model.config.vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    base = score(model)
    if not (folder / LORA_CONFIG).exists():  # Medusa heads alone change no result
        return base, base
    with tempfile.TemporaryDirectory() as links:
        # PEFT would look on the Hub for weights that are saved as model.safetensors.
        names = {name: name for name in (LORA_CONFIG, "adapter_model.safetensors", "adapter_model.bin")}
        if not any((folder / name).exists() for name in list(names)[1:]):
            names["adapter_model.safetensors"] = "model.safetensors"
        for link, name in names.items():
            Path(links, link).symlink_to((folder / name).absolute())
        return base, score(PeftModel.from_pretrained(model, links))
