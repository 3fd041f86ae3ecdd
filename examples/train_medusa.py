"""Trains version 2 Medusa heads for the example model, on the model's own greedy answers.

The model is frozen, so it runs once: its last hidden states are kept as it answers, and the heads
train on those. Serve the result like any adapter, with --lora-modules medusa=FOLDER.
"""

import argparse
import json
from pathlib import Path

import torch
from questions import questions
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from train_adapters import MODEL, chat_prompt
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

PROMPTS_AT_ONCE = 50
ANSWER_TOKENS = 160
BATCH = 256
TEACHER_TEMPERATURE = 0.7


def answer_states(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, asked: list[str]
) -> list[Tensor]:
    """For each question, the hidden state that chose each token of the answer: [tokens, hidden]."""
    steps: list[Tensor] = []
    prompts = [chat_prompt(tokenizer, question) for question in asked]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    with model.lm_head.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0][:, -1].clone())):
        output = model.generate(**batch, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    ended = output[:, batch.input_ids.shape[1] :] == tokenizer.eos_token_id
    lengths = (ended.cumsum(1) == 0).sum(1) + 1
    return [states[:length].clone() for states, length in zip(torch.stack(steps, 1), lengths, strict=True)]


def collect(model: PreTrainedModel, prompts: int, cache: Path) -> list[Tensor]:
    """Carries on from what `cache` already holds."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    asked = questions()[:prompts]
    answers: list[Tensor] = torch.load(cache, weights_only=True) if cache.exists() else []
    while len(answers) < len(asked):
        answers += answer_states(model, tokenizer, asked[len(answers) :][:PROMPTS_AT_ONCE])
        cache.parent.mkdir(parents=True, exist_ok=True)
        torch.save(answers, partial := cache.with_suffix(".partial"))
        partial.replace(cache)
        print(f"Answered {len(answers)} of {len(asked)} questions", flush=True)
    return answers[:prompts]


def train_head(now: Tensor, later: Tensor, vocabulary: Tensor, epochs: int) -> dict[str, Tensor]:
    """Fits x + silu(Wx + b) so that from each of `now` it predicts what the model does from `later`."""
    # The states' dimensions differ widely in scale. Train on standardised ones, and fold that in afterwards.
    mean, deviation = now.mean(0), now.std(0)
    linear = nn.Linear(len(mean), len(mean))
    nn.init.zeros_(linear.weight)
    optimizer = torch.optim.AdamW(linear.parameters(), lr=5e-3, weight_decay=0.1)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(now)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, total_iters=len(batches))
    for step, rows in enumerate(batches):
        guess = now[rows] + F.silu(linear((now[rows] - mean) / deviation))
        teacher = F.softmax(later[rows] @ vocabulary.T / TEACHER_TEMPERATURE, dim=1)
        loss = F.cross_entropy(guess @ vocabulary.T, teacher)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"  step {step} of {len(batches)}: loss {loss.item():.2f}", flush=True)
    weight = linear.weight.detach() / deviation
    return {"weight": weight, "bias": linear.bias.detach() - weight @ mean}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=len(questions()))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/lora-serve/medusa-states.pt")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # A sharp softmax is full of them, and they are slow.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    answers = collect(model, args.prompts, args.cache)
    # A softmax over only the tokens in the answers costs a tenth of a full one.
    used = torch.cat([model.lm_head(states).argmax(1) for states in answers]).unique()

    tensors = {}
    for head in range(args.heads):
        print(f"Training head {head}", flush=True)
        now = torch.cat([states[: -head - 1] for states in answers])
        later = torch.cat([states[head + 1 :] for states in answers])
        trained = train_head(now, later, model.lm_head.weight[used], args.epochs)
        tensors |= {f"{head}.0.linear.{name}": tensor.half() for name, tensor in trained.items()}

    args.output.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.output / "medusa_lm_head.safetensors")
    config = {"base_model_name_or_path": MODEL, "medusa_num_heads": args.heads, "medusa_num_layers": 1}
    (args.output / "config.json").write_text(json.dumps({**config, "version": 2}, indent=2) + "\n")


if __name__ == "__main__":
    main()
