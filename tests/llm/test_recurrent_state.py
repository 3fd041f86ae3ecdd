"""Qwen3.5's recurrent state, through snapshots, chunks, pre-emption and drafts."""

import random

import pytest

from tests.local import LocalLLM, assert_matches_peft, greedy
from tests.tiny import make_adapter, make_model

# As in Qwen's, the think tags open the reply that is being written, and earlier replies lack them.
TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)
NUM_TEMPLATE_TOKENS = 38
"""Around one message of the user."""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    make_model(folder, "qwen3_5_text", max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def adapter(qwen, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), qwen)


def message(role, length):
    letters = random.Random(length).choices("abcdefghijklmnopqrstuvwxyz ", k=length)
    return {"role": role, "content": "".join(letters)}


def random_prompt(length):
    return random.Random(length).choices(range(256), k=length)


def uncached(qwen, completions, adapter=None):
    """Return the tokens that each completion's prompt gives when it is computed from the start."""
    tokens = []
    for completion in completions:
        with LocalLLM(qwen) as llm:
            params = greedy(len(completion.tokens))
            tokens.append(llm.generate([completion.prompt_token_ids], params, adapter)[0].tokens)
    return tokens


def two_turns(llm, num_prompt_tokens, adapter):
    chat = [message("user", num_prompt_tokens - NUM_TEMPLATE_TOKENS)]
    (first,) = llm.chat(chat, greedy(), adapter)
    assert len(first.prompt_token_ids) == num_prompt_tokens
    chat += [{"role": "assistant", "content": first.text}, message("user", 20)]
    return first, llm.chat(chat, greedy(), adapter)[0]


def test_a_second_turn_takes_85_percent_of_the_first_prompt_and_no_bit_changes(qwen, adapter):
    lengths = [501, 511, 512, 513, 530, 1500]
    with LocalLLM(qwen) as llm:
        seconds = [two_turns(llm, length, adapter)[1] for length in lengths]
    for length, second in zip(lengths, seconds, strict=True):
        assert second.cached_tokens >= 0.85 * length
    assert [second.tokens for second in seconds] == uncached(qwen, seconds, adapter)


@pytest.mark.parametrize(("backend", "shards"), [("cpu", 2), ("portable", 1)])
def test_a_turn_that_starts_from_a_snapshot_matches_peft(qwen, adapter, backend, shards):
    with LocalLLM(qwen, shards, kernel_backend=backend) as llm:
        turns = two_turns(llm, 300, adapter)
        (of_base,) = llm.generate([turns[1].prompt_token_ids], greedy())
    assert [completion.cached_tokens for completion in (*turns, of_base)] == [0, 256, 0]
    for completion in turns:
        assert_matches_peft(qwen, adapter, completion)


def test_many_requests_go_on_from_one_snapshot_of_their_system_prompt_at_once(qwen):
    chats = [[message("system", 150), message("user", length)] for length in range(30, 35)]
    with LocalLLM(qwen) as llm:
        llm.chat(chats[0], greedy())
        completions = llm.chat(chats[1:], greedy())
    assert [completion.cached_tokens for completion in completions] == [0, 160, 160, 160]
    assert [completion.tokens for completion in completions] == uncached(qwen, completions)


def test_chunks_and_preemption_change_no_bit(qwen):
    prompts = [random_prompt(length) for length in (290, 300, 310)]
    with LocalLLM(qwen) as llm:
        expected = llm.generate(prompts, greedy(150))
        capacity = llm.executor.shards[0].capacity

    # All three start, and cannot all end.
    tight = {"pool_memory": 3 * capacity.num_pages_for(320) * capacity.page_bytes}
    with LocalLLM(qwen, max_model_len=460, max_num_batched_tokens=37, **tight) as llm:
        completions = llm.generate(prompts, greedy(150))
        assert llm.stats().counters.num_preemptions
    assert [each.tokens for each in completions] == [each.tokens for each in expected]


@pytest.mark.parametrize("heads", [2, 5])
def test_medusa_saves_steps_and_changes_no_bit(qwen, adapter, tmp_path, make_zero_drafter, heads):
    drafting = make_zero_drafter(make_adapter(tmp_path, qwen), qwen, heads=heads)
    params = greedy(60, temperature=1, seed=0, logit_bias={0: 11})
    prompts = [random_prompt(300)]
    with LocalLLM(qwen) as llm:
        (expected,) = llm.generate(prompts, params, adapter)
        num_plain_steps = len(llm.executor.plans)
        (drafted,) = llm.generate(prompts, params, drafting)
        num_drafted_steps = len(llm.executor.plans) - num_plain_steps

    assert drafted.tokens == expected.tokens
    assert drafted.drafted_tokens > drafted.accepted_tokens > 15
    assert num_drafted_steps == num_plain_steps - drafted.accepted_tokens
