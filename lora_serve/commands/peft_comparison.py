"""`lora-serve check --against-peft`: scores one text with the engine and with PEFT."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from lora_serve.adapters.convert.adapter import convert
from lora_serve.adapters.convert.embeddings import HEAD
from lora_serve.adapters.peft.known_faults import known_peft_fault
from lora_serve.adapters.reader import ValidatedAdapter
from lora_serve.adapters.storage.files import LORA_CONFIG
from lora_serve.checkpoint.quantization.at_load import as_served
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.checkpoint.weights import Weights
from lora_serve.config import EngineConfig
from lora_serve.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from lora_serve.llm import LLM

TOLERANCE = 1e-3
_TEXT = (
    "The lighthouse keeper counted 42 ships, then wrote:\n\n"
    "def tally(ships):\n    return len(ships)"
)
_NUM_ALTERNATIVES = 5
_NUM_OWN_TOKENS = 4
_PREFIX_STEP = 5

_Scores = dict[tuple[int, int], float]
"""Log-probabilities by position and token id, or a classifier's logits by position and label."""


class _PeftScores(NamedTuple):
    """As `_Scores`, with every token or label at every position."""

    adapted: torch.Tensor
    base: torch.Tensor | None = None
    """Without the adapter. A classifier's head is its own, so it has none."""


class Line(NamedTuple):
    """One line of the report."""

    label: str
    value: str


class Comparison(NamedTuple):
    """The report's lines on PEFT, and why the check fails, if it does."""

    lines: list[Line]
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class Subject:
    """An adapter and the model that it is checked on."""

    config: EngineConfig
    checkpoint: Weights
    model_folder: Path
    adapter_folder: Path
    validated: ValidatedAdapter

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec


def compare_with_peft(subject: Subject) -> Comparison:
    """Score one text on both sides in float32, and then in the dtype that `serve` would use."""
    token_ids = _sample_tokens(subject)
    ours = _served_scores(subject, token_ids, "float32")
    try:
        with warnings.catch_warnings(action="ignore"):
            peft_adapted, peft_base = _peft_scores(subject, token_ids)
    except Exception as error:  # PEFT has no error class of its own
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        lines = [Line("PEFT", f"cannot load it, so nothing was compared ({reason})")]
        failure = "PEFT cannot load the adapter, so nothing was compared"
        return _fail_unless_known(subject, lines, failure)

    difference = _largest_difference(ours, peft_adapted)
    agrees = difference <= TOLERANCE
    verdict = f"{'within' if agrees else 'OVER'} {TOLERANCE:g}"
    if scheme := subject.spec.quantization_scheme or subject.config.quantization:
        verdict += f", on the dequantised {scheme} weights"
    compared = "logits" if subject.validated.info.classifier else "log-probabilities"
    lines = [Line("PEFT", f"{compared} differ by at most {difference:.1e}, {verdict}")]
    if peft_base is not None:
        unadapted = {index: peft_base[index].item() for index in ours}
        effect = _largest_difference(unadapted, peft_adapted)
        lines.append(Line("effect", f"in PEFT the adapter moves them by up to {effect:.2g}"))
    if not agrees:
        failure = f"in float32 the adapter differs from PEFT by {difference:.1e}"
        return _fail_unless_known(subject, lines, failure)

    dtype = _served_dtype(subject)
    if dtype != "float32":
        rounding = _largest_difference(_served_scores(subject, token_ids, dtype), peft_adapted)
        note = f"in {dtype} they differ from PEFT's float32 by at most {rounding:.1e}"
        lines.append(Line("as served", note))
    return Comparison(lines)


def _fail_unless_known(subject: Subject, lines: list[Line], failure: str) -> Comparison:
    """Report the failure, unless PEFT is known to get this adapter wrong."""
    if fault := known_peft_fault(subject.adapter_folder, subject.spec):
        return Comparison([*lines, Line("note", f"PEFT is known to be wrong here: {fault}")])
    return Comparison(lines, failure)


def _largest_difference(scores: _Scores, reference: torch.Tensor) -> float:
    """Return the largest absolute difference, which is NaN if any is."""
    differences = [score - reference[index].item() for index, score in scores.items()]
    return torch.tensor(differences).abs().max().item()


def _served_dtype(subject: Subject) -> str:
    from lora_serve.worker.startup.settings import choose_device, choose_dtypes

    dtypes = choose_dtypes(subject.config, subject.spec, choose_device(subject.config))
    return str(dtypes.weights).removeprefix("torch.")


def _sample_tokens(subject: Subject) -> list[int]:
    """Choose what to score: some of the tokens that the adapter trains or adds, then a text."""
    from lora_serve.text.tokenizer import Tokenizer

    vocab_size = subject.validated.info.vocab_size
    token_ids = []
    for trained_ids in subject.validated.stored.token_ids.values():
        token_ids += trained_ids[:_NUM_OWN_TOKENS]
    token_ids += range(subject.spec.vocab_size, vocab_size)[:_NUM_OWN_TOKENS]
    text_ids = Tokenizer(subject.model_folder).encode(_TEXT)
    token_ids += [token_id for token_id in text_ids if token_id < vocab_size]
    return token_ids[: subject.spec.max_position_embeddings - 1]


def _served_scores(subject: Subject, token_ids: list[int], dtype: str) -> _Scores:
    """Run the tokens through the engine."""
    from lora_serve import LLM

    # Room to spare for this adapter and this text, leaving the rest of the memory to PEFT.
    kv_bytes = 32 * (len(token_ids) + 256) * subject.spec.num_layers * subject.spec.hidden_size
    adapter_bytes = 8 * subject.validated.info.num_parameters
    options = subject.config.model_dump(exclude={"model"}, exclude_unset=True) | {
        "dtype": dtype,
        "pool_memory": 4 * (adapter_bytes + kv_bytes) + (64 << 20),
        "max_model_len": len(token_ids) + 1,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 128,
    }
    score = _label_logits if subject.validated.info.classifier else _logprobs
    with LLM(subject.model_folder, **options) as llm:
        return score(llm, token_ids, subject.adapter_folder)


def _logprobs(llm: "LLM", token_ids: list[int], adapter: Path) -> _Scores:
    """Score each of the tokens, and its likeliest alternatives."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=_NUM_ALTERNATIVES)
    (scored,) = llm.generate([token_ids], params, adapter)
    return {
        (position, token_id): logprob
        for position, token in enumerate(scored.prompt_logprobs)
        for token_id, logprob in ((token.id, token.logprob), *token.top)
        if logprob is not None
    }


def _label_logits(llm: "LLM", token_ids: list[int], adapter: Path) -> _Scores:
    """Classify the tokens, and some of their beginnings."""
    prefixes = [token_ids[:length] for length in range(len(token_ids), 0, -_PREFIX_STEP)]
    return {
        (len(result.prompt_token_ids) - 1, label): logit
        for result in llm.classify(prefixes, adapter, use_activation=False)
        for label, logit in enumerate(result.probs)
    }


@torch.no_grad()
def _peft_scores(subject: Subject, token_ids: Sequence[int]) -> _PeftScores:
    """Run the tokens through PEFT."""
    from lora_serve.commands.peft_model import add_score_head, load_adapter, load_base
    from lora_serve.commands.peft_weights import write_head

    input_ids = torch.tensor([token_ids])
    validated = subject.validated
    quantization = subject.config.quantization
    vocab_size = validated.info.vocab_size
    model = load_base(subject.model_folder, subject.checkpoint, vocab_size, quantization)
    if classifier := validated.info.classifier:
        add_score_head(model, subject.spec, classifier.num_labels)
        load_adapter(model, subject.adapter_folder, validated.naming)
        hidden_states = model.eval().get_decoder()(input_ids=input_ids).last_hidden_state
        return _PeftScores(model.score(hidden_states[0]))

    def logprobs(model: torch.nn.Module) -> torch.Tensor:
        return model.eval()(input_ids=input_ids).logits[0].log_softmax(dim=-1)

    head = model.get_output_embeddings()
    base = logprobs(model)
    if (subject.adapter_folder / LORA_CONFIG).exists():  # Medusa heads alone change no result.
        model = load_adapter(model, subject.adapter_folder, validated.naming)
    if quantization:
        # Only now, since PEFT loads its copy of an adapted head into the base.
        served = as_served(subject.checkpoint, quantization)
        write_head(head, served, convert(validated.stored, served).updates.get(HEAD))
    return _PeftScores(logprobs(model), base)
