"""Teaches an adapter to answer briefly, with TRL's AsyncGRPOTrainer and a running server.

The server samples from each version of the adapter, and this process takes the steps. It also runs
on a CPU. docs/training.md has the server's command line.
"""

import argparse
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from questions import questions
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback, set_seed
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """Reward each reply for having few characters.

    A count of tokens would not do: at first all replies reach the limit, and none is the better.
    """
    return [-float(len(reply["content"])) for (reply,) in completions]


class NamedTrainer(AsyncGRPOTrainer):
    """Loads its versions as RUN_NAME-v1 and so on. TRL's own name is the same for every run."""

    def _init_lora_sync(self, model: PeftModel) -> bool:
        self._lora_name = self.args.run_name
        return super()._init_lora_sync(model)

    def unload_versions(self) -> None:
        """Unload what TRL leaves on the server, whose names the next run will need."""
        oldest = max(self.model_version - self.args.max_staleness, 1)
        for version in range(oldest, self.model_version + 1):
            self.vllm_client.unload_lora_adapter(f"{self._lora_name}-v{version}")
        shutil.rmtree(self._lora_dir, ignore_errors=True)


class Report(TrainerCallback):
    """Prints a line for each step."""

    def on_log(self, args, state, control, logs, **kwargs) -> None:
        gap = logs.get("sampling/sampling_logp_difference/max")
        if gap is None:
            return
        facts = []
        # TRL reports the rollouts that ended since the last step, and there may be none.
        if logs.get("reward") is not None:
            facts.append(f"reward {logs['reward']:.1f}")
        # Later samples may be a step old, which the trainer's loss corrects for.
        if state.global_step == 1:
            facts.append(f"on-policy, its log-probabilities within {gap:.1e} of the server's")
        print(f"step {state.global_step}:", ", ".join(facts) or "no new rollouts", flush=True)


def attend_on_cpu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None,
    window_size: tuple[int, int],
    softcap: float = 0,
    **_: object,
) -> torch.Tensor:
    """Compute FlashAttention's causal `flash_attn_varlen_func`, on [tokens, heads, features]."""
    if softcap or window_size != (-1, -1):
        raise NotImplementedError("this model's attention needs FlashAttention, and so a GPU")
    outputs = []
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (query_start, query_end), (key_start, key_end) in spans:
        output = scaled_dot_product_attention(
            query[query_start:query_end].transpose(0, 1),
            key[key_start:key_end].transpose(0, 1),
            value[key_start:key_end].transpose(0, 1),
            attn_mask=causal_lower_right(query_end - query_start, key_end - key_start),
            scale=softmax_scale,
            enable_gqa=True,
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def let_trl_train_on_cpu() -> None:
    """Replace the two functions of TRL's trainer that need CUDA. Neither talks to the server."""
    flash_attention = SimpleNamespace(flash_attn_varlen_func=attend_on_cpu)
    async_grpo_trainer._flash_attn = lambda *_: flash_attention
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None


def load_policy(model: str, start: Path | None) -> PeftModel:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if start:
        return PeftModel.from_pretrained(base, start, is_trainable=True)
    return get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "output", type=Path, help="A folder in the server's --adapter-dir. Its name is the run's."
    )
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default=MODEL, help="The server's base model.")
    parser.add_argument("--start", type=Path, help="An adapter to go on from.")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--max-tokens", type=int, default=24, help="The longest reply.")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    is_on_cpu = not torch.cuda.is_available()
    if is_on_cpu:
        let_trl_train_on_cpu()
    config = AsyncGRPOConfig(
        output_dir=str(args.output),
        run_name=args.output.resolve().name,
        vllm_server_base_url=args.url,
        rollout_worker_timeout=1800,  # Its start shares the cores with the server.
        max_steps=args.steps,
        learning_rate=2e-3,
        temperature=args.temperature,
        max_completion_length=args.max_tokens,
        num_generations=8,
        max_concurrent_rollouts=16,
        max_staleness=1,
        token_budget=16 * args.max_tokens + 128,
        use_cpu=is_on_cpu,
        bf16=not is_on_cpu,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    set_seed(config.seed)
    prompts = [[{"role": "user", "content": question}] for question in questions()]
    trainer = NamedTrainer(
        load_policy(args.model, args.start),
        reward_funcs=brevity,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=[Report()],
    )
    trainer.remove_callback(PrinterCallback)
    try:
        trainer.train()
    finally:
        trainer.unload_versions()
    trainer.model.save_pretrained(args.output)
    print(f"Saved {args.output}, which the server serves as {config.run_name!r}")


if __name__ == "__main__":
    main()
