"""Measures what n-gram drafts and predictions gain, through lora_serve.LLM.

Two engines take turns, one with `speculative="ngram"`. Predictions go to the other. Times include
prefill: no request finds its prompt in the prefix cache.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from harness.inputs import MODEL
from harness.pairs import Result, interleave, ratios
from harness.script import Report, add_pairs_argument, argument_parser

from lora_serve import LLM, Completion, SamplingParams
from lora_serve.engine.request import Request

CODE = '''def summarise(orders):
    """Return the number of orders and the total price for each customer."""
    totals = {}
    counts = {}
    for order in orders:
        if order.is_cancelled:
            continue
        name = order.customer.strip().lower()
        totals[name] = totals.get(name, 0) + order.price * order.quantity
        counts[name] = counts.get(name, 0) + 1
    rows = []
    for name in sorted(totals):
        rows.append((name, counts[name], round(totals[name], 2)))
    return rows
'''
PROSE = (
    "The ferry leaves the harbour at seven, when the fog still lies on the water. Most of its "
    "passengers work at the cannery on the far shore, and they have taken the same seats for "
    "years. The captain sells coffee from a flask beside the wheel, and keeps the coins in an old "
    "boot. In winter the crossing can take an hour, because ice gathers around the buoys and the "
    "engine must be nursed through it. Nobody complains, since the only other way is a road of "
    "ninety miles that closes with the first snow."
)
COPYING = (
    f"Add type hints to this function, and give the whole function.\n\n```python\n{CODE}```",
    f"Repeat this text exactly, and correct any spelling mistakes.\n\n{PROSE}",
)
QUESTIONS = (
    "Where does paper come from?",
    "Explain how airplanes stay in the air.",
    "Make up a story about a lost kite.",
    "Should I rent or buy a home?",
)
GREEDY = SamplingParams(max_tokens=160, temperature=0)
SAMPLED = replace(GREEDY, max_tokens=96, temperature=0.8, top_p=0.95)


class Case(NamedTuple):
    """Some requests, made one by one unless `is_batched`. Without `predict`, n-grams draft."""

    title: str
    prompts: Sequence[str]
    params: SamplingParams
    predict: Callable[[str], str] | None = None
    """Makes a prediction from the right reply."""
    is_batched: bool = False


def edited(text: str) -> str:
    words = text.split(" ")
    return " ".join("thing" if index % 20 == 19 else word for index, word in enumerate(words))


CASES = {
    "copy": Case("N-grams, a reply that copies its prompt", COPYING, GREEDY),
    "fresh": Case("N-grams, open questions, greedy", QUESTIONS, replace(GREEDY, max_tokens=96)),
    "sampled": Case("N-grams, open questions, sampled", QUESTIONS, SAMPLED),
    "batch": Case("N-grams, 16 open questions at once", QUESTIONS * 4, SAMPLED, is_batched=True),
    "right": Case("A right prediction", QUESTIONS[:2], SAMPLED, str),
    "edited": Case("A prediction with every 20th word wrong", QUESTIONS[:2], SAMPLED, edited),
    "wrong": Case("A prediction of another text", QUESTIONS, SAMPLED, lambda _: PROSE),
}


class UncachedLLM(LLM):
    """Shares no prefix between requests."""

    def _admit(self, *arguments: Any) -> list[Request]:
        return [replace(request, cache_salt=request.id) for request in super()._admit(*arguments)]


class Side:
    """One side of a comparison. A call makes the case's requests, and returns the seconds."""

    def __init__(self, llm: LLM, case: Case) -> None:
        self.predictions: list[str | None] = [None] * len(case.prompts)
        self.completions: list[Completion] = []
        self._chat = llm.chat
        self._is_batched = case.is_batched
        self._chats = [[{"role": "user", "content": prompt}] for prompt in case.prompts]
        self._params = [replace(case.params, seed=seed) for seed in range(len(case.prompts))]

    def __call__(self) -> float:
        start = time.perf_counter()
        if self._is_batched:
            self.completions = self._chat(self._chats, self._params, prediction=self.predictions)
        else:
            requests = zip(self._chats, self._params, self.predictions, strict=True)
            self.completions = [
                self._chat(chat, params, prediction=text)[0] for chat, params, text in requests
            ]
        return time.perf_counter() - start


def measure(case: Case, plain_llm: LLM, ngram_llm: LLM, num_pairs: int, report: Report) -> None:
    plain = Side(plain_llm, case)
    drafted = Side(plain_llm if case.predict else ngram_llm, case)
    if case.predict:
        plain()
        drafted.predictions = [case.predict(completion.text) for completion in plain.completions]
    seconds = interleave({"without drafts": plain, "with drafts": drafted}, num_pairs)

    pairs = zip(plain.completions, drafted.completions, strict=True)
    num_changed = sum(a.token_ids != b.token_ids for a, b in pairs)
    num_tokens = sum(len(completion.tokens) for completion in drafted.completions)
    num_drafted = sum(completion.drafted_tokens for completion in drafted.completions)
    num_accepted = sum(completion.accepted_tokens for completion in drafted.completions)
    counts = f"{num_tokens} tokens, {num_drafted} drafted, {num_accepted} accepted"
    speed_ups = ratios(seconds["without drafts"], seconds["with drafts"])
    report.add(Result(f"{case.title} ({counts})", speed_ups))
    report.add(Result("  Replies that changed", [num_changed], at_most=0, unit="replies"))


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_pairs_argument(parser)
    parser.add_argument("--quantization", help="of the base model, as for `serve`")
    args = parser.parse_args()

    report = Report(args.json)
    options = {"quantization": args.quantization, "pool_memory": "512MiB"}
    with (
        UncachedLLM(MODEL, **options) as plain_llm,
        UncachedLLM(MODEL, speculative="ngram", **options) as ngram_llm,
    ):
        for llm in (plain_llm, ngram_llm):
            llm.chat([{"role": "user", "content": "Hello!"}])
        for name in args.cases:
            measure(CASES[name], plain_llm, ngram_llm, args.pairs, report)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    raise SystemExit(main())
