"""Digests are stored and given to clients, so these are the ones that version 0.1.0 gives."""

import pytest
import torch
from safetensors.torch import save

from tests import tiny
from tests.adapters.zoo import DROP, WEIGHTS, Q, update_json

FACTORS = {
    f"{Q}.lora_A.weight": torch.arange(4.0 * 42).view(4, 42),
    f"{Q}.lora_B.weight": torch.ones(60, 4, dtype=torch.bfloat16),
}


def with_stale_end_token(folder):
    for name in "config.json", "generation_config.json":
        update_json(folder / name, eos_token_id=0)


def with_no_end_token(folder):
    for name in "config.json", "generation_config.json":
        update_json(folder / name, eos_token_id=DROP)


@pytest.mark.parametrize(
    ("edit_base", "digest"),
    [(with_stale_end_token, "8018745c38a9c8f1"), (with_no_end_token, "de305db5ee5f6907")],
)
def test_the_bases_tokenizer_and_defaults_change_no_digest(zoo, edit_base, digest):
    model = zoo("llama", edit_base=edit_base)
    files = {
        WEIGHTS: save(FACTORS),
        "generation_config.json": {"eos_token_id": [2, tiny.END_TOKEN]},
    }
    info = model.add(model.edited(files=files))
    assert info.digest[:16] == digest
    assert {2, tiny.END_TOKEN} <= {*info.eos_token_ids, *model.base.spec.eos_token_ids}
