import itertools

import pytest
import torch

from lora_serve.adapters import limits
from lora_serve.adapters.canonical import count_parameters, tensors_of
from lora_serve.adapters.sums import weighted_sum
from lora_serve.errors import RequestError
from tests.adapters.zoo import prompt

SCALES = {"plain": 0.7, "patterns": -1.5, "embedding_and_head": 0.25, "lora_bias": 2.0}


@pytest.fixture
def parts(llama):
    return [(llama.add(llama.adapter(name)), scale) for name, scale in SCALES.items()]


def test_the_sum_is_what_peft_gives_with_all_of_them_active(llama, parts):
    expected = llama.peft_sum(
        {llama.adapter(name): scale for name, scale in SCALES.items()}, prompt()
    )
    total = weighted_sum(parts)
    assert (llama.logprobs(total) - expected).abs().max() < 1e-4
    assert total.num_parameters == count_parameters(llama.store.load(total, llama.base))


def test_the_order_changes_neither_digest_nor_bits(llama, parts):
    assert len({weighted_sum(order) for order in itertools.permutations(parts)}) == 1
    forward, backward = (
        llama.store.load(weighted_sum(p), llama.base) for p in (parts, parts[::-1])
    )
    assert all(map(torch.equal, tensors_of(forward), tensors_of(backward)))


def test_each_scale_is_part_of_the_identity(parts):
    (a, _), (b, _), *_ = parts
    recipes = [(1, 2), (2, 1), (1, 2.0000001), (1, -2), (0, 2)]
    assert len({weighted_sum([(a, x), (b, y)]).digest for x, y in recipes}) == len(recipes)


def test_what_adds_up_to_one_adapter_is_that_adapter(llama, parts):
    (a, _), (b, _), *_ = parts
    dora = llama.add(llama.adapter("dora"))
    assert weighted_sum([(a, 0.25), (b, 0), (a, 0.75)]) == a
    assert weighted_sum([(dora, 1)]) == dora


def test_a_scale_of_zero_gives_the_base(llama, parts):
    nothing = weighted_sum([(info, 0.0) for info, _ in parts])
    assert (llama.logprobs(nothing) - llama.peft(None, *prompt())).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("dora", "DoRA"),
        ("saved_norms", "replaced weights"),
        ("trainable_tokens", "trainable tokens"),
        ("smaller_vocabulary", "resized vocabulary"),
        ("medusa_with_lora", "Medusa"),
    ],
)
def test_what_cannot_be_summed_is_named(llama, parts, variant, reason):
    with pytest.raises(RequestError, match=rf"adapters\[1\] has .*{reason}") as refusal:
        weighted_sum([parts[0], (llama.add(llama.adapter(variant)), 1.0)])
    assert refusal.value.param == "adapters"


def test_limits(parts):
    info = parts[0][0]
    too_many = [(info, 1.0)] * (limits.SUM_PARTS + 1)
    for bad in [], too_many, *([(info, scale)] for scale in (float("nan"), float("inf"), -1e4)):
        with pytest.raises(RequestError):
            weighted_sum(bad)
