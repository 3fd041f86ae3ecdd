"""Training data that the example model writes itself: it asks questions, then answers them."""

import json
import random
from pathlib import Path

from train_adapters import MODEL

from lora_serve import LLM, SamplingParams

AT_ONCE = 128
QUESTION_TOKENS = 24
ANSWER_TOKENS = 112
OPENINGS = """
What is, What are, What should I, What makes, What was, How do, How can I, How does, Why is, Why do,
Who, When, Where, Which, Is it, Should, Can you, Could you explain, Explain, Describe, List,
Give me, Suggest, Write a, Write a short, Tell me, Compare, Help me, I need, I am, I have, My
"""

Talk = tuple[list[int], list[int]]
"""The token ids of a prompt and of its answer."""


def conversations(count: int, cache: Path) -> list[Talk]:
    """Return `count` conversations, carrying on from those that `cache` already holds."""
    talks = [json.loads(line) for line in cache.read_text().splitlines()] if cache.exists() else []
    if len(talks) < count:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with LLM(MODEL, max_num_seqs=AT_ONCE) as llm, cache.open("a") as file:
            while len(talks) < count:
                chats = [[{"role": "user", "content": text}] for text in _ask(llm, seed=len(talks))]
                answers = llm.chat(chats, SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0))
                new = [(list(answer.prompt_token_ids), answer.token_ids) for answer in answers]
                print(*map(json.dumps, new), sep="\n", file=file, flush=True)
                talks += new
                print(f"Answered {len(talks)} of {count} questions", flush=True)
    return talks[:count]


def _ask(llm: LLM, seed: int) -> list[str]:
    """Have the model make up questions. It goes on with a user's turn as with its own."""
    openings = [
        opening.strip() for opening in random.Random(seed).choices(OPENINGS.split(","), k=AT_ONCE)
    ]
    params = [
        SamplingParams(max_tokens=QUESTION_TOKENS, min_p=0.02, stop=("\n", "?"), seed=seed + index)
        for index in range(AT_ONCE)
    ]
    endings = llm.generate([f"<|im_start|>user\n{opening}" for opening in openings], params)
    texts = [opening + ending.text for opening, ending in zip(openings, endings, strict=True)]
    # Drop a sentence that was cut short. A stop string is not part of the text.
    whole = [text[: text.rindex(".") + 1] if "." in text else f"{text}?" for text in texts]
    return list(dict.fromkeys(whole))
