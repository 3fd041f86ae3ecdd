"""Adapters on quantised checkpoints, against PEFT on the libraries' own dequantised weights."""

import itertools
import json
import random

import pytest
import torch

from lora_serve import LLM
from lora_serve.adapters.reader import read_adapter
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.cli import main
from lora_serve.errors import ConfigError
from tests import tiny
from tests.adapters.zoo import prompt
from tests.local import LocalLLM, error_against, greedy
from tests.model.test_real_model import CHAT, EXAMPLES, OPTIONS
from tests.quantized import FIXTURES, SCHEMES
from tests.tiny_configs import FAMILIES, WRAPPERS

PARAMS = greedy(3, prompt_logprobs=3)
ALL_FAMILIES = [*FAMILIES, *WRAPPERS]
# Only bitsandbytes turns GPT-2's Conv1D into a linear, and takes widths that no group divides.
FOR_ANY_MODEL = ["nf4", "nf4_double", "fp4_as_bfloat16", "bnb_int8"]
ONLY_BITSANDBYTES = ("gpt2", "qwen2_vl", "qwen2_5_vl")
SAMPLED_FAMILIES = [*FAMILIES, "gemma3", "qwen3_5"]


def schemes_for(family):
    return FOR_ANY_MODEL if family in ONLY_BITSANDBYTES else list(SCHEMES)


def deal_variants(families, aligned):
    """Give each variant to one of the families that it fits, the least loaded first."""
    dealt = {family: [] for family in families}
    for name, variant in tiny.VARIANTS.items():
        fitting = [family for family in families if variant.fits(aligned(family))]
        dealt[min(fitting, key=lambda family: len(dealt[family]))].append(name)
    return dealt


@pytest.fixture(scope="module")
def dealt(aligned):
    return deal_variants(SAMPLED_FAMILIES, aligned)


def assert_served_as_by_peft(pair, variants, shards, root):
    adapters = [tiny.VARIANTS[name](root / name, pair.twin) for name in variants]
    adapters.append(None)
    base = Checkpoint(pair.folder, read_spec(pair.folder))
    infos = [read_adapter(folder, base, pair.folder).info for folder in adapters[:-1]]
    prompts = [*(prompt(info.vocab_size) for info in infos), prompt()]
    with LocalLLM(pair.folder, shards) as llm:
        completions = llm.generate(prompts, PARAMS, adapters)
    for adapter, completion in zip(adapters, completions, strict=True):
        tokens = [*completion.prompt_token_ids, *completion.token_ids]
        expected = tiny.reference_logprobs(pair.twin, adapter, tokens)
        assert error_against(expected, completion) < 1e-3, adapter


def quantize_for(pair, scheme, family):
    """An untied head is quantised too. A tower is not, since its twin would have to load."""
    return pair(scheme, family, skip="vision|visual|multi_modal")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "family"), list(enumerate(SAMPLED_FAMILIES)))
def test_each_family_scheme_and_variant_once(pair, dealt, tmp_path, number, family):
    schemes = schemes_for(family)
    checkpoint = quantize_for(pair, schemes[number % len(schemes)], family)
    assert_served_as_by_peft(checkpoint, dealt[family], 1 + number % 2, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "scheme"),
    [(family, scheme) for family in ALL_FAMILIES for scheme in schemes_for(family)],
)
def test_every_family_in_every_scheme(pair, aligned, tmp_path, family, scheme):
    """Each scheme takes every few of the variants, so that each family meets them all."""
    schemes = schemes_for(family)
    names = [name for name, variant in tiny.VARIANTS.items() if variant.fits(aligned(family))]
    own = names[schemes.index(scheme) :: len(schemes)]
    for shards in 1, 2:
        root = tmp_path / str(shards)
        assert_served_as_by_peft(quantize_for(pair, scheme, family), own, shards, root)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shards"), list(itertools.product(FIXTURES, (1, 2))))
def test_awq_and_gptq(pair, tmp_path, name, shards):
    assert_served_as_by_peft(pair(name), ["dora" if shards == 1 else "plain"], shards, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "family", "shards"),
    [("nf4_double", "qwen3_moe", 1), ("w4a16_asym", "phi3", 2), ("block_fp8", "llama", 1)],
)
def test_neighbours_chunks_and_the_cache_change_no_bit(pair, tmp_path, scheme, family, shards):
    folder, twin = quantize_for(pair, scheme, family)
    adapters = [
        None,
        *(tiny.VARIANTS[name](tmp_path / name, twin) for name in ("plain", "dora")),
    ] * 3
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=rng.randint(1, 70)) for _ in adapters]
    params = greedy(12, temperature=0.9, seed=4)

    def tokens(completions):
        return [completion.tokens for completion in completions]

    with LocalLLM(folder, shards, dtype="auto") as llm:
        jobs = zip(prompts, adapters, strict=True)
        alone = tokens(llm.generate([each], params, adapter)[0] for each, adapter in jobs)
        cached = llm.generate(prompts, params, adapters)
    assert any(completion.cached_tokens for completion in cached)
    assert tokens(cached) == alone
    for chunk_size in 13, 512:
        with LocalLLM(folder, shards, dtype="auto", max_num_batched_tokens=chunk_size) as llm:
            assert tokens(llm.generate(prompts, params, adapters)) == alone


def test_the_flag_is_refused_on_a_quantised_checkpoint(pair):
    with pytest.raises(ConfigError, match=r"already quantised \(awq\).*drop --quantization"):
        LLM(pair("awq").folder, quantization="int8")


def test_the_flag_changes_nothing_on_a_checkpoint_in_its_own_format(pair):
    """vLLM's users give --quantization bitsandbytes with such checkpoints too."""
    folder = pair("nf4_double", skip="lm_head|k_proj").folder
    completions = []
    for quantization in None, "nf4":
        with LocalLLM(folder, quantization=quantization) as llm:
            completions += llm.generate([prompt()], PARAMS)
    assert completions[0] == completions[1]


def check_against_peft(capsys, model, adapter, *flags):
    arguments = [str(model), str(adapter), "--against-peft", "--kernel-backend", "portable"]
    status = main(["check", *arguments, *flags])
    return status, capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "family", "variant"),
    [
        ("nf4", "gpt2", "dora"),
        ("w8a8", "mixtral", "experts_fused"),
        ("block_fp8", "qwen3_5", "head"),
        *(
            pytest.param("nf4", family, "plain", marks=pytest.mark.exhaustive)
            for family in ALL_FAMILIES
        ),
    ],
)
def test_check_compares_on_a_checkpoints_weights(pair, tmp_path, capsys, scheme, family, variant):
    folder, twin = quantize_for(pair, scheme, family)
    status, report = check_against_peft(capsys, folder, tiny.VARIANTS[variant](tmp_path, twin))
    assert status == 0, report
    assert f"on the dequantised {read_spec(folder).quantization.scheme} weights" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "family", "variant"),
    [
        ("int4", "qwen2", "dora_tables"),
        ("int8", "llama3", "larger_vocabulary_tokens"),
        ("nf4", "qwen3_moe", "plain"),
        *(
            pytest.param("int4", family, variant, marks=pytest.mark.exhaustive)
            for family in ("qwen2", "mixtral")
            for variant in tiny.VARIANTS
        ),
    ],
)
def test_check_compares_on_the_flags_weights(aligned, tmp_path, capsys, flag, family, variant):
    model = aligned(family)
    if not tiny.VARIANTS[variant].fits(model):
        pytest.skip("the variant does not fit the family")
    adapter = tiny.VARIANTS[variant](tmp_path, model)
    status, report = check_against_peft(capsys, model, adapter, "--quantization", flag)
    assert status == 0, report
    assert f"within 0.001, on the dequantised {flag} weights" in report


def test_smollm2_under_nf4_matches_peft_on_bitsandbytes(real_model, tmp_path):
    """Here PEFT runs on bitsandbytes' own linears, both for the flag and for its saved model."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        real_model, quantization_config=config, dtype=torch.float32
    )
    base.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(real_model).save_pretrained(tmp_path)
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())

    params = greedy(4, prompt_logprobs=1)
    with LocalLLM(real_model, quantization="nf4", **OPTIONS) as llm:
        (by_flag,) = llm.chat(CHAT, params, EXAMPLES[1])
    with LocalLLM(tmp_path, 2, **OPTIONS) as llm:
        (from_files,) = llm.chat(CHAT, params, EXAMPLES[1])
    for module in base.modules():
        # Where the CPU has AVX512-BF16, bitsandbytes would round scales and inputs to bfloat16.
        module.support_avx512bf16_for_cpu = False
    peft = PeftModel.from_pretrained(base, EXAMPLES[1]).eval()
    expected = tiny.logprobs_of(peft, [*by_flag.prompt_token_ids, *by_flag.token_ids])
    assert error_against(expected, by_flag) < 1e-3
    assert error_against(expected, from_files) < 1e-3
