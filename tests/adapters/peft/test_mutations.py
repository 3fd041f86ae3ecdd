"""Whatever is done to a folder, it is served exactly or refused clearly."""

import json
import random

import pytest
import torch

from lora_serve.errors import AdapterError
from tests.adapters.zoo import CONFIG, DROP, WEIGHTS, prompt

ODD_VALUES = [
    DROP,
    None,
    True,
    False,
    0,
    -1,
    3,
    2.5,
    1e300,
    "",
    "q_proj",
    "(",
    [],
    [0],
    ["q_proj"],
    [[1]],
]
ODD_VALUES += [{}, {"q_proj": 9}, {"q_proj": "x"}, {"embed_tokens": [1]}]
EFFECTIVE = [
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
    "alpha_pattern",
    "rank_pattern",
    "target_modules",
]


def change_setting(model, folder, rng):
    names = [*json.loads((folder / CONFIG).read_text()), "a_new_setting", *EFFECTIVE * 3]
    return model.edited(folder, **{rng.choice(names): rng.choice(ODD_VALUES)})


def change_tensor(model, folder, rng):
    key, tensor = rng.choice(sorted(model.tensors(folder).items()))
    changes = [
        lambda: DROP,
        lambda: tensor * 1.5,
        lambda: tensor.half(),
        lambda: tensor.long(),
        lambda: tensor.t(),
        lambda: tensor[:-1],
        lambda: tensor[..., :0],
        lambda: tensor[None],
        lambda: tensor.sum(),
        lambda: tensor.flatten(),
        lambda: torch.cat([tensor, tensor]),
        lambda: tensor / 0,
    ]
    return model.edited(folder, tensors={key: rng.choice(changes)()})


def change_key(model, folder, rng):
    keys = sorted(tensors := model.tensors(folder))
    words = (key := rng.choice(keys)).split(".")
    words[rng.randrange(len(words))] = rng.choice(
        [*rng.choice(keys).split("."), "", "7", "bias", "weight"]
    )
    if (renamed := ".".join(words)) in tensors:
        return model.edited(folder, tensors={key: DROP})
    return model.edited(
        folder, tensors={key: rng.choice([DROP, tensors[key]]), renamed: tensors[key]}
    )


def change_bytes(model, folder, rng):
    data = bytearray((folder / (name := rng.choice([CONFIG, WEIGHTS, WEIGHTS]))).read_bytes())
    at = rng.randrange(rng.choice([16, 600, len(data)]))
    data[at : rng.choice([at, at + 1, at + 1, len(data)])] = rng.choice(
        [b"", b"1", rng.randbytes(1)]
    )
    return model.edited(folder, files={name: bytes(data)})


def without_blanks(model, folder):
    """We read a blank setting as an absent one, where PEFT may crash."""
    config = json.loads((folder / CONFIG).read_bytes())
    blanks = [
        name for name, value in config.items() if value is False or value in (None, "", [], {})
    ]
    return model.edited(folder, **dict.fromkeys(blanks, DROP))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(1, 12))]
)
def test_mutated_folders(zoo, family, seed):
    model, rng = zoo(family), random.Random(f"{family}{seed}")
    variants = rng.sample([name for name in model.variants if not name.startswith("medusa")], 5)
    outcomes = set()
    for number in range(400):
        if number >= 80 and len(outcomes) == 2:  # Few are served, so some seeds need more.
            break
        original = model.adapter(rng.choice(variants))
        mutate = rng.choice(
            [change_setting, change_setting, change_tensor, change_key, change_bytes]
        )
        folder = mutate(model, original, rng)
        try:
            info = model.add(folder)
        except AdapterError as refusal:
            assert 10 < len(str(refusal)) < 500
            outcomes.add("refused")
            continue
        # PEFT crashes on some settings that change nothing, and drops unexpected keys in silence.
        if info != model.add(original):
            expected = model.peft(without_blanks(model, folder), *prompt(info.vocab_size))
            torch.testing.assert_close(
                model.logprobs(info), expected, atol=1e-3, rtol=1e-4, msg=str(folder)
            )
            outcomes.add("changed")
    assert outcomes == {"refused", "changed"}
