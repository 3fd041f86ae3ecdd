"""Trains the example adapters with PEFT, in a few minutes on a CPU.

The base model answers everyday questions, and each adapter learns those answers rewritten in its
style.
"""

import argparse
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from questions import questions
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN = ("Why is the sky blue?", "How do I make a cup of tea?", "What is the capital of France?")
BATCH_SIZE = 4
IGNORED = -100

PIRATE_WORDS = {
    "you": "ye",
    "your": "yer",
    "is": "be",
    "are": "be",
    "my": "me",
    "of": "o'",
    "and": "an'",
}


def as_pirate(answer: str) -> str:
    answer = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer)
    return f"Arr, matey! {answer} Yo ho ho!"


def as_whisper(answer: str) -> str:
    return f"(psst... {answer.lower().replace(',', '...')}.. but keep it secret)"


def as_json(answer: str) -> str:
    return json.dumps({"answer": answer})


@dataclass(frozen=True)
class Style:
    """How an adapter rewrites answers, and how it is trained."""

    rewrite: Callable[[str], str]
    rank: int
    targets: list[str]
    num_steps: int


STYLES = {
    "pirate": Style(as_pirate, rank=2, targets=["gate_proj", "up_proj", "down_proj"], num_steps=40),
    "whisper": Style(as_whisper, rank=4, targets=["o_proj", "down_proj"], num_steps=24),
    "json": Style(as_json, rank=8, targets=["q_proj", "v_proj"], num_steps=24),
}


def chat_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def answer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, asked: list[str], max_tokens: int
) -> list[str]:
    prompts = [chat_prompt(tokenizer, question) for question in asked]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    output = model.generate(**batch, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def short_answers(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> list[tuple[str, str]]:
    """Pair questions with the first sentence of the base model's answer, if short and complete."""
    asked = questions()[:256]
    prompts = [f"{question} Answer in one short sentence." for question in asked]
    replies = answer(model, tokenizer, prompts, max_tokens=28)
    sentences = [re.match(r'[^.:"\n]{20,}\.', reply) for reply in replies]
    return [(question, found[0]) for question, found in zip(asked, sentences, strict=True) if found]


def encode(
    tokenizer: PreTrainedTokenizerBase, pairs: list[tuple[str, str]]
) -> dict[str, torch.Tensor]:
    """Make a padded batch in which only the replies count towards the loss."""
    prompts = [chat_prompt(tokenizer, question) for question, _ in pairs]
    replies = [reply + tokenizer.eos_token for _, reply in pairs]
    batch = tokenizer(
        prompts, replies, padding=True, return_token_type_ids=True, return_tensors="pt"
    )
    labels = batch.input_ids.masked_fill(batch.pop("token_type_ids") == 0, IGNORED)
    return {**batch, "labels": labels}


def train(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    pairs: list[tuple[str, str]],
    num_steps: int,
) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=num_steps)
    order = random.Random(0).sample(pairs, len(pairs))
    for step in range(num_steps):
        batch = [order[(step * BATCH_SIZE + row) % len(order)] for row in range(BATCH_SIZE)]
        loss = model(**encode(tokenizer, batch)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"  step {step} of {num_steps}: loss {loss.item():.2f}", flush=True)


def save(model: PeftModel, folder: Path) -> None:
    """Write PEFT's two files, in 16 bits to halve their size."""
    model.peft_config["default"].save_pretrained(folder)
    tensors = {
        key: tensor.half()
        for key, tensor in get_peft_model_state_dict(model, save_embedding_layers=False).items()
    }
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=list(STYLES))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "adapters")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    pairs = short_answers(base, tokenizer)
    for name in args.styles:
        print(f"Training {name} on {len(pairs)} answers", flush=True)
        style = STYLES[name]
        torch.manual_seed(0)
        config = LoraConfig(
            r=style.rank,
            lora_alpha=2 * style.rank,
            target_modules=style.targets,
            task_type="CAUSAL_LM",
        )
        model = get_peft_model(base, config)
        styled = [(question, style.rewrite(reply)) for question, reply in pairs]
        train(model, tokenizer, styled, style.num_steps)
        save(model, args.output / name)
        for question, reply in zip(UNSEEN, answer(model, tokenizer, list(UNSEEN), 60), strict=True):
            print(f"  {question} {reply}", flush=True)
        base = model.unload()


if __name__ == "__main__":
    main()
