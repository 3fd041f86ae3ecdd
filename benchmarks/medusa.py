"""Measures what Medusa heads gain for a single greedy request, through lora_serve.LLM.

Train the heads with examples/train_medusa.py. It trains on other questions, which the model makes
up. Each question here is asked once on each side, so the prefix cache holds only the system prompt.
The questions are dealt among the pairs. Times include prefill.
"""

import time
from pathlib import Path

from harness.inputs import MODEL
from harness.pairs import Result, interleave, ratios
from harness.script import Report, add_pairs_argument, argument_parser, positive

from lora_serve import LLM, Completion, SamplingParams

QUESTIONS = (
    "Where does paper come from?",
    "Can you suggest some things to do on a long train journey?",
    "Write a short note thanking a neighbour for their help.",
    "My phone keeps running out of storage. What should I do?",
    "What are the differences between cats and dogs as pets?",
    "Explain how airplanes stay in the air.",
    "Should I rent or buy a home?",
    "List the steps for changing a light bulb safely.",
    "Who were the ancient Romans?",
    "I feel nervous about speaking in public. Any advice?",
    "What happens when water freezes?",
    "Write a Python function that reverses a string.",
    "Which skills does a nurse need?",
    "Make up a story about a lost kite.",
    "Why do leaves change colour in autumn?",
)


class Side:
    """One side of the comparison. A call answers some questions, and returns tokens per second."""

    def __init__(self, llm: LLM, heads: Path | None, num_pairs: int, max_tokens: int) -> None:
        self.completions: list[Completion] = []
        self._llm = llm
        self._heads = heads
        self._shares = (QUESTIONS[start::num_pairs] for start in range(num_pairs))
        self._params = SamplingParams(max_tokens=max_tokens, temperature=0)
        self._ask("Hello!")

    def __call__(self) -> float:
        start = time.perf_counter()
        completions = [self._ask(question) for question in next(self._shares)]
        seconds = time.perf_counter() - start
        self.completions += completions
        return sum(len(completion.tokens) for completion in completions) / seconds

    def _ask(self, question: str) -> Completion:
        return self._llm.chat([{"role": "user", "content": question}], self._params, self._heads)[0]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("heads", type=Path, help="the folder of Medusa heads")
    add_pairs_argument(parser, default=len(QUESTIONS))
    parser.add_argument("--max-tokens", type=positive, default=128, help="(default: 128)")
    args = parser.parse_args()
    if args.pairs > len(QUESTIONS):
        parser.error(f"there are questions for at most {len(QUESTIONS)} pairs")

    report = Report(args.json)
    with LLM(MODEL) as llm:
        medusa = Side(llm, args.heads, args.pairs, args.max_tokens)
        plain = Side(llm, None, args.pairs, args.max_tokens)
        rates = interleave({"with heads": medusa, "without": plain}, args.pairs)

    num_changed = sum(
        a.token_ids != b.token_ids
        for a, b in zip(medusa.completions, plain.completions, strict=True)
    )
    num_tokens = sum(len(completion.tokens) for completion in medusa.completions)
    num_drafted = sum(completion.drafted_tokens for completion in medusa.completions)
    num_accepted = sum(completion.accepted_tokens for completion in medusa.completions)
    if not num_drafted:
        raise SystemExit(f"{args.heads} drafted nothing. Does it hold Medusa heads?")
    report.note(
        tokens=num_tokens, drafted=num_drafted, accepted=num_accepted, tokens_per_second=rates
    )
    report.add(Result("Answers that the heads changed", [num_changed], at_most=0, unit="answers"))
    report.add(Result("Drafts accepted", [100 * num_accepted / num_drafted], unit="%"))
    report.add(
        Result("Tokens in a step", [num_tokens / (num_tokens - num_accepted)], unit="tokens")
    )
    report.add(Result("Speed-up", ratios(rates["with heads"], rates["without"])))


if __name__ == "__main__":
    main()
