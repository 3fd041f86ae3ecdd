"""Wrong drafts change no output, so only a comparison with the formula can show them."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, silu

from tests.local import LocalLLM, greedy
from tests.tiny import make_medusa, reference_model


def draft_logits(model, heads, tokens):
    """[heads, vocabulary], from the position before the last of `tokens`."""
    base, tensors = reference_model(model), load_file(heads / "medusa_lm_head.safetensors")
    with torch.no_grad():
        state = base.model(torch.tensor([tokens[:-1]])).last_hidden_state[0, -1]
        rows = []
        for head in range(len({key.split(".")[0] for key in tensors})):
            x, block = state, 0
            while (name := f"{head}.{block}.linear") + ".bias" in tensors:
                x = x + silu(linear(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"]))
                block += 1
            rows.append(linear(x, tensors.get(f"{head}.{block}.weight", base.lm_head.weight)))
    return torch.stack(rows)


def record_drafts(llm, monkeypatch):
    """Return a list that gains each drafter's first token, its latest, its tokens and drafts."""
    found, take_result = [], llm.executor.result

    def recording_result():
        plan = llm.executor.plans[-1]
        result = take_result()
        for (first, count), drafts in zip(plan.drafters, result.draft_token_ids, strict=True):
            row = plan.logits_indices[first]
            sequence = llm._engine._core.scheduler.running[
                plan.query_start_loc.searchsorted(row, "right") - 1
            ]
            tokens = [*sequence.token_ids, result.token_ids[first]]
            for logit in range(first + 1, first + 1 + count):
                if plan.input_ids[plan.logits_indices[logit]] != tokens[-1]:
                    break
                tokens.append(result.token_ids[logit])
            found.append(
                (sequence.request.prompt_token_ids[0], sequence.token_ids[-1], tokens, drafts)
            )
        return result

    monkeypatch.setattr(llm.executor, "result", recording_result)
    return found


@pytest.mark.parametrize(("backend", "shards"), [("cpu", 1), ("portable", 2)])
def test_drafts_follow_the_formula_in_a_batch_of_both_versions(
    tmp_path, monkeypatch, model, backend, shards
):
    heads = {
        1: make_medusa(tmp_path / "1", model, version=1, heads=2, blocks=2, noise=0.3),
        2: make_medusa(tmp_path / "2", model, version=2, heads=4, noise=0.3),
        3: make_medusa(tmp_path / "3", model, version=2, heads=3),
    }
    with LocalLLM(model, shards, kernel_backend=backend) as llm:
        found = record_drafts(llm, monkeypatch)
        prompts = [[first] * length for first in heads for length in (2, 9)]
        completions = llm.generate(prompts, greedy(10), [heads[prompt[0]] for prompt in prompts])
    assert any(completion.accepted_tokens for completion in completions)
    assert {first for first, *_ in found} == heads.keys()
    for first, _, tokens, drafts in found:
        assert drafts == draft_logits(model, heads[first], tokens).argmax(1).tolist()


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_drafts_are_common_tokens_unless_the_latest_is_rare(tmp_path, monkeypatch, model, backend):
    common = 100
    monkeypatch.setattr("lora_serve.model.layers.lm_head.NUM_COMMON_TOKENS", common)
    heads = make_medusa(tmp_path, model, noise=0.3)
    with LocalLLM(model, kernel_backend=backend) as llm:
        found = record_drafts(llm, monkeypatch)
        for prompt in [5, 6], [200, 201]:
            llm.generate([prompt], greedy(10), heads)
    assert {latest < common for _, latest, _, _ in found} == {True, False}
    for _, latest, tokens, drafts in found:
        logits = draft_logits(model, heads, tokens)[:, : common if latest < common else None]
        assert drafts == logits.argmax(1).tolist()
