"""Every variant through the engine, mixed in one batch, against PEFT."""

import itertools
import os
from pathlib import Path

import pytest

from lora_serve.checkpoint.locate import ModelLocation
from tests import tiny
from tests.adapters.zoo import prompt
from tests.local import LocalLLM, error_against, greedy
from tests.tiny_configs import WRAPPERS

SETUPS = [(1, "cpu"), (2, "portable"), (2, "cpu"), (1, "portable")]
PARAMS = greedy(4, prompt_logprobs=3)
# Every variant runs on one of the first four with each shard count and backend.
IN_FULL = ("llama", "qwen2", "gpt2", "mixtral")
# Their close kin take turns.
IN_THIRDS = ("llama3", "mistral", "qwen3", "qwen3_moe")
# The others run the variants that meet what is new in them, on one setup each.
OWN_CORNERS = {
    "granite": ["dora_tables", "larger_vocabulary_lora", "lora_bias", "medusa_v1"],
    "granitemoehybrid": ["dora", "trainable_tokens", "saved_tied"],
    "phi3": ["dora", "lora_bias", "block_diagonal", "patterns"],
    "gemma2": ["saved_norms", "tied_lora", "larger_vocabulary_dora"],
    "qwen3_5_text": ["dora", "saved_norms", "lora_bias", "medusa_with_lora"],
    "qwen3_5_moe_text": ["dora", "router", "experts_fused"],
    "gemma4_text": [
        *("per_layer_embedding", "per_layer_dora", "per_layer_tokens"),
        *("larger_vocabulary", "smaller_vocabulary", "saved_norms", "dora"),
    ],
    "gemma4_moe": ["dora", "router", "experts_fused", "saved_norms"],
    "gemma3": ["plain", "saved_norms", "trainable_tokens_under_head_lora"],
    "qwen3_vl": ["patterns", "larger_vocabulary"],
}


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
        enumerate([*tiny.FAMILIES, *WRAPPERS]), enumerate(SETUPS)
    ):
        name = f"{family}-{setup[0]}-{setup[1]}"
        # Nothing has to be compiled for these.
        is_quick = setup[1] == "portable" and family in ("llama", "qwen2")
        marks = [] if is_quick else [pytest.mark.slow]
        is_whole = family in IN_FULL and index // 2 == IN_FULL.index(family) % 2
        whole_marks = marks if is_whole else pytest.mark.exhaustive
        yield pytest.param(family, *setup, slice(None), id=name, marks=whole_marks)
        if family in IN_THIRDS and index // 2 == number % 2:
            third = slice(number % 3, None, 3)
            yield pytest.param(family, *setup, third, id=f"{name}-sample", marks=marks)
        if family in OWN_CORNERS and index == number % len(SETUPS):
            corners = OWN_CORNERS[family]
            yield pytest.param(family, *setup, corners, id=f"{name}-sample", marks=marks)


@pytest.mark.parametrize(("family", "shards", "backend", "sample"), list(matrix()))
def test_variants_mixed_in_one_batch(zoo, family, shards, backend, sample):
    model = zoo(family)
    names = model.variants[sample] if isinstance(sample, slice) else sample
    folders = {name: model.adapter(name) for name in names} | {"base": None}
    assert_served_as_by_peft(model, folders, run_mixed(model, folders, shards, backend))


def test_the_matrix_reaches_every_variant(zoo):
    in_full = {name for family in IN_FULL for name in zoo(family).variants}
    assert in_full.union(*OWN_CORNERS.values()) == tiny.VARIANTS.keys()


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3_5_text", marks=pytest.mark.slow),
        *(
            pytest.param(family, marks=pytest.mark.exhaustive)
            for family in ("granite", "gemma3_text", "gemma4_text", "gemma4_moe")
        ),
    ],
)
def test_biases_on_attention(zoo, family):
    model = zoo(family, attention_bias=True)
    folders = {name: model.adapter(name) for name in ("dora_bias", "bias_lora_only", "bias_all")}
    assert_served_as_by_peft(model, folders, run_mixed(model, folders, 2, "cpu"))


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
