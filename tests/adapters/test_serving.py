"""Every variant through the engine, mixed in one batch, against PEFT."""

import itertools
import os
from pathlib import Path

import pytest

from lora_serve.checkpoint.locate import ModelLocation
from tests import tiny
from tests.adapters.zoo import prompt
from tests.local import LocalLLM, error_against, greedy

SETUPS = [(1, "cpu"), (2, "portable"), (2, "cpu"), (1, "portable")]
PARAMS = greedy(4, prompt_logprobs=3)
# Every variant runs on one of the first four with each shard count and backend.
# The rest take turns.
IN_FULL = ("llama", "qwen2", "gpt2", "mixtral")


def assert_served_as_by_peft(model, folders, completions):
    for name, completion in zip(folders, completions, strict=True):
        tokens = [*completion.prompt_token_ids, *completion.token_ids]
        assert error_against(model.peft(folders[name], *tokens), completion) < 1e-3, name
        if folders[name] and (folders[name] / "adapter_config.json").exists():
            known = tokens[
                : tokens.index(0x07) + 1
            ]  # up to the tokens that only some vocabularies have
            adapted, base = (
                model.peft(folders[name], *tokens)[: len(known)],
                model.peft(None, *known),
            )
            assert (adapted[:, :250] - base[:, :250]).abs().max() > 0.05, name


def run_mixed(model, folders, shards, backend, **options):
    """Prompts of different lengths, so that no adapter's rows line up with another's."""
    sizes = [
        model.add(folder).vocab_size if folder else tiny.VOCAB_SIZE for folder in folders.values()
    ]
    prompts = [prompt(size) + [65] * (index % 3) for index, size in enumerate(sizes)]
    options = {"kernel_backend": backend, "max_num_batched_tokens": 150} | options
    with LocalLLM(model.folder, shards, **options) as llm:
        return llm.generate(prompts, PARAMS, list(folders.values()))


def matrix():
    for (number, family), (index, setup) in itertools.product(
        enumerate(tiny.FAMILIES), enumerate(SETUPS)
    ):
        name = f"{family}-{setup[0]}-{setup[1]}"
        is_quick = setup[1] == "portable" and family in (
            "llama",
            "qwen2",
        )  # nothing has to be compiled
        marks = [] if is_quick else [pytest.mark.slow]
        if family in IN_FULL and index // 2 == IN_FULL.index(family) % 2:
            yield pytest.param(family, *setup, slice(None), id=name, marks=marks)
        else:
            yield pytest.param(family, *setup, slice(None), id=name, marks=pytest.mark.exhaustive)
        if family not in IN_FULL and index // 2 == number % 2:
            yield pytest.param(
                family, *setup, slice(number % 3, None, 3), id=f"{name}-sample", marks=marks
            )


@pytest.mark.parametrize(("family", "shards", "backend", "sample"), list(matrix()))
def test_variants_mixed_in_one_batch(zoo, family, shards, backend, sample):
    model = zoo(family)
    folders = {name: model.adapter(name) for name in model.variants[sample]} | {"base": None}
    assert_served_as_by_peft(model, folders, run_mixed(model, folders, shards, backend))


def test_the_matrix_reaches_every_variant(zoo):
    assert {name for family in IN_FULL for name in zoo(family).variants} == tiny.VARIANTS.keys()


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "portable"])
def test_an_odd_vocabulary_on_three_shards_through_two_slots(zoo, backend):
    """The tied head, the embedding and added tokens, each reusing the pages of the one before."""
    model = zoo("qwen2")
    names = (
        "larger_vocabulary_dora",
        "head",
        "saved_tied",
        "embedding",
        "smaller_vocabulary",
        "tied_lora",
    )
    folders = {name: model.adapter(name) for name in names} | {"base": None}
    assert_served_as_by_peft(model, folders, run_mixed(model, folders, 3, backend, max_loras=2))


@pytest.mark.slow
def test_no_variant_changes_a_bit_of_its_neighbours(zoo):
    model = zoo("qwen2")
    folders = [None, *map(model.adapter, model.variants)]
    params = greedy(4, prompt_logprobs=3, temperature=1, seed=5)
    with LocalLLM(model.folder, kernel_backend="cpu", dtype="auto") as llm:
        together = llm.generate([prompt(250)] * len(folders), params, folders)
        alone = [llm.generate([prompt(250)], params, folder)[0] for folder in folders]
    assert [(c.prompt_logprobs, c.tokens) for c in together] == [
        (c.prompt_logprobs, c.tokens) for c in alone
    ]


@pytest.mark.slow
def test_replaced_positions_and_biases_of_norms(zoo):
    gpt2 = zoo("gpt2")
    folders = {
        "wpe": gpt2.make(target_modules=["c_fc"], modules_to_save=["wpe", "ln_2"], bias="all")
    }
    assert_served_as_by_peft(gpt2, folders, run_mixed(gpt2, folders, 2, "cpu"))


def test_an_adapter_chats_with_its_own_template_and_stops_at_its_own_token(llama):
    folder, messages = llama.adapter("larger_vocabulary"), [{"role": "user", "content": "hi"}]
    with LocalLLM(llama.folder, kernel_backend="portable") as llm:
        (own,) = llm.chat(messages, greedy(ignore_eos=False, logit_bias={259: 100}), folder)
        (base,) = llm.chat(messages, greedy())
    assert (own.prompt_token_ids[0], own.token_ids, own.finish_reason) == (260, [259], "stop")
    assert base.prompt_token_ids[0] == tiny.START_TOKEN


@pytest.mark.parametrize(
    ("shards", "backend"), [pytest.param(1, "cpu", marks=pytest.mark.slow), (2, "portable")]
)
def test_a_weighted_sum_beside_its_parts(llama, shards, backend):
    scales = {"plain": 0.7, "embedding_and_head": -0.25, "lora_bias": 2.0}
    total = {llama.adapter(name): scale for name, scale in scales.items()}
    with LocalLLM(llama.folder, shards, kernel_backend=backend) as llm:
        summed, *_ = llm.generate([prompt()] * 4, PARAMS, [total, *total])
    tokens = [*summed.prompt_token_ids, *summed.token_ids]
    assert error_against(llama.peft_sum(total, tokens), summed) < 1e-3


@pytest.mark.slow
@pytest.mark.skipif(
    "LORA_SERVE_TEST_ADAPTERS" not in os.environ, reason="names the published adapters' folder"
)
def test_published_adapters_on_the_real_gpt2(tmp_path):
    model = ModelLocation.find("openai-community/gpt2").folder(weights=True)
    folders = [
        Path(os.environ["LORA_SERVE_TEST_ADAPTERS"], name)
        for name in ("gpt2-fmi-chatbot", "gpt2-reviews")
    ]
    text = "I bought this last week, and when does the faculty open?"
    with LocalLLM(model, pool_memory="256MiB", max_model_len=64) as llm:
        completions = llm.generate([text] * 3, greedy(8, prompt_logprobs=3), [*folders, None])
    for folder, completion in zip(folders, completions, strict=False):
        # PEFT reads the weights under one name only.
        (copy := tmp_path / folder.name).mkdir()
        (copy / "adapter_config.json").symlink_to((folder / "adapter_config.json").absolute())
        (copy / "adapter_model.safetensors").symlink_to(
            next(folder.glob("*.safetensors")).absolute()
        )
        expected = tiny.reference_logprobs(
            model, copy, [*completion.prompt_token_ids, *completion.token_ids]
        )
        assert error_against(expected, completion) < 1e-3
        pairs = zip(completion.prompt_logprobs, completions[-1].prompt_logprobs, strict=True)
        assert max(abs(adapted.logprob - base.logprob) for adapted, base in pairs) > 0.05
