"""Trains version 2 Medusa heads for the example model, on the model's own greedy answers.

The model is frozen, so its last hidden states are computed once, and the heads train on those.
Serve the result like any adapter, with --lora-modules medusa=FOLDER.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from self_talk import Talk, conversations
from torch import Tensor, nn
from torch.nn import functional as F
from train_adapters import MODEL
from transformers import AutoModelForCausalLM, PreTrainedModel

CONVERSATIONS_AT_ONCE = 8
BATCH_SIZE = 256
TRAINED_TOKENS = 5000
TEACHER_TEMPERATURE = 0.7
DROPOUT = 0.1


def answer_states(model: PreTrainedModel, talks: list[Talk], saved: Path) -> list[Tensor]:
    """Compute the hidden states that chose each answer's tokens: [num_tokens, hidden_size]."""
    if saved.exists():
        return torch.load(saved, weights_only=True)
    talks = sorted(talks, key=lambda talk: sum(map(len, talk)))
    answers = []
    for start in range(0, len(talks), CONVERSATIONS_AT_ONCE):
        batch = talks[start : start + CONVERSATIONS_AT_ONCE]
        # Padding comes last, where no real token attends to it.
        ids = nn.utils.rnn.pad_sequence(
            [torch.tensor(prompt + answer) for prompt, answer in batch], batch_first=True
        )
        hidden = model.model(ids, use_cache=False).last_hidden_state
        for states, (prompt, answer) in zip(hidden, batch, strict=True):
            answers.append(states[len(prompt) - 1 :][: len(answer)].clone())
    partial = saved.with_suffix(".partial")
    torch.save(answers, partial)
    partial.replace(saved)
    return answers


def train_head(now: Tensor, later: Tensor, vocabulary: Tensor, epochs: int) -> dict[str, Tensor]:
    """Fit x + silu(Wx + b) to predict, from each of `now`, what the model does from `later`."""
    # The states' directions differ widely in scale. Train on whitened ones, then fold that in.
    mean = now.mean(0)
    variances, directions = torch.linalg.eigh(torch.cov(now.T))
    whiten = directions / (variances + variances.median()).sqrt()
    whitened = (now - mean) @ whiten
    linear = nn.Linear(len(mean), len(mean))
    nn.init.zeros_(linear.weight)
    optimizer = torch.optim.AdamW(linear.parameters(), lr=6e-3, weight_decay=0.1, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(now)).split(BATCH_SIZE)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, total_iters=len(batches))
    for step, rows in enumerate(batches):
        guess = now[rows] + F.silu(linear(F.dropout(whitened[rows], DROPOUT)))
        teacher = F.softmax(later[rows] / TEACHER_TEMPERATURE @ vocabulary.T, dim=1)
        loss = F.cross_entropy(guess @ vocabulary.T, teacher)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 200 == 0:
            print(f"  step {step} of {len(batches)}: loss {loss.item():.2f}", flush=True)
    weight = linear.weight.detach() @ whiten.T
    return {"weight": weight, "bias": linear.bias.detach() - weight @ mean}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--heads", type=int, default=3)
    parser.add_argument("--conversations", type=int, default=1152)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/lora-serve")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # A sharp softmax is full of them, and they are slow.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    talks = conversations(args.conversations, args.cache / "self-talk.jsonl")
    answers = answer_states(model, talks, args.cache / f"states-{len(talks)}.pt")
    # A softmax over only the tokens that the answers use most costs a tenth of a full one.
    counts = torch.tensor([token for _, answer in talks for token in answer]).bincount()
    vocabulary = model.lm_head.weight[counts.argsort(descending=True)[:TRAINED_TOKENS]]

    tensors = {}
    for head in range(args.heads):
        print(f"Training head {head}", flush=True)
        now = torch.cat([states[: -head - 1] for states in answers])
        later = torch.cat([states[head + 1 :] for states in answers])
        trained = train_head(now, later, vocabulary, args.epochs)
        tensors |= {f"{head}.0.linear.{name}": tensor.half() for name, tensor in trained.items()}

    args.output.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.output / "medusa_lm_head.safetensors")
    config = {
        "base_model_name_or_path": MODEL,
        "medusa_num_heads": args.heads,
        "medusa_num_layers": 1,
    }
    (args.output / "config.json").write_text(json.dumps({**config, "version": 2}, indent=2) + "\n")


if __name__ == "__main__":
    main()
