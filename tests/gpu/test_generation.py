"""Tiny models generate through the triton backend and match PEFT.

In the interpreter, bounds are checked and free pages hold NaN. On a GPU, this is the whole path with its
start-up and real graphs.
"""

import pytest

from lora_serve import LLM
from tests.interpreter import DEVICE
from tests.local import LocalLLM, error_against, greedy
from tests.tiny import FAMILIES, VARIANTS, make_adapter, make_model, reference_logprobs

ON_GPU = DEVICE.type == "cuda"


def open_llm(model, shards=1, **options):
    options = {"kernel_backend": "triton", "dtype": "float32", "pool_memory": "32MiB"} | options
    return LLM(model, max_num_seqs=8, **options) if ON_GPU else LocalLLM(model, shards, **options)


def check_against_peft(model, adapters, completions, tolerance=1e-3):
    for adapter, completion in zip(adapters, completions, strict=True):
        tokens = [*completion.prompt_token_ids, *completion.token_ids]
        assert error_against(reference_logprobs(model, adapter, tokens), completion) < tolerance, adapter
        if adapter and "medusa_v" not in adapter.name and max(tokens) < 258:
            base = reference_logprobs(model, None, tokens)
            assert (
                max(
                    abs(t.logprob - base[i - len(completion.tokens) - 1, t.id])
                    for i, t in enumerate(completion.tokens)
                )
                > tolerance
            )


def generate_with_variants(folder, family, variants, shards=1, **model_settings):
    model = make_model(folder / "model", family, **model_settings)
    adapters = [
        *(VARIANTS[name](folder / name, model) for name in variants if VARIANTS[name].fits(model)),
        None,
    ]
    prompts = [list(range(3 + i, 3 + i + (17 if i == 0 else 2))) for i in range(len(adapters))]
    with open_llm(model, shards) as llm:
        check_against_peft(model, adapters, llm.generate(prompts, greedy(3), adapters))


@pytest.mark.parametrize(
    ("family", "variants", "settings"),
    [
        ("mistral", ["patterns", "dora", "medusa_with_lora"], {}),
        ("qwen3_moe", ["experts_split", "saved_norms"], {"num_hidden_layers": 1}),
        ("gpt2", ["lora_bias", "larger_vocabulary_lora"], {"n_layer": 1}),
    ],
    ids=["mistral", "qwen3_moe", "gpt2"],
)
def test_a_mixed_batch_matches_peft(tmp_path, launches, family, variants, settings):
    generate_with_variants(tmp_path, family, variants, **settings)
    assert {"shrink", "expand", "gain_and_bias", "attend_to_pages"} <= {launch.kernel for launch in launches}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quarter", range(4))
def test_every_variant_matches_peft(tmp_path, launches, family, quarter):
    generate_with_variants(tmp_path, family, list(VARIANTS)[quarter::4], shards=1 + quarter % 2)


def test_forty_adapters_through_two_slots(tmp_path, launches):
    model = make_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    targets = [["o_proj"], ["lm_head"], ["o_proj", "lm_head"]]
    adapters = [
        make_adapter(tmp_path / str(i), model, i, r=1 + i % 9, target_modules=targets[i % 3])
        for i in range(40)
    ]
    with open_llm(model, max_loras=2) as llm:
        completions = llm.generate([[i, i + 1] for i in range(40)], greedy(2), adapters)
    check_against_peft(model, adapters, completions)
