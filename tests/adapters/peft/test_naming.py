"""An adapter of a vision model works whichever class it was trained under."""

import re

import pytest
import torch

from lora_serve.adapters.peft.naming import Skipped
from tests.adapters.zoo import DROP, PREFIX, in_old_names
from tests.tiny_configs import WRAPPERS

DECODER = f"{PREFIX}model.language_model"
# One for each way in which checkpoints name the decoder.
SAMPLE = ("qwen2_vl", "mistral3", "qwen3_5")
EACH_WRAPPER = [
    pytest.param(family, marks=() if family in SAMPLE else pytest.mark.exhaustive)
    for family in WRAPPERS
]


def in_full(trunk):
    """Settings that select modules by their whole names, so that they fit one naming alone."""
    layers = f"{trunk}.layers"
    return [
        {
            "target_modules": rf"{layers}\.\d\.(self_attn\.[qo]|mlp\.up)_proj|.*lm_head",
            "exclude_modules": [f"{layers}.0.mlp.up_proj"],
            "rank_pattern": {f"^{layers}.1.self_attn.q_proj": 7},
            "alpha_pattern": {f"^{layers}.1.*": 20},
            "modules_to_save": [f"{trunk}.norm", f"{trunk}.embed_tokens"],
        },
        {
            "target_modules": ["o_proj", f"{layers}.0.self_attn.q_proj"],
            "layers_to_transform": [1],
            "target_parameters": [f"{layers}.1.self_attn.k_proj.weight"],
            "trainable_token_indices": {f"{trunk}.embed_tokens": [101, 3]},
        },
    ]


@pytest.mark.parametrize("family", EACH_WRAPPER)
def test_either_class_of_adapter_fits_either_base(zoo, family):
    # Gemma 3's text class would cap the logits, where its wrapper does not.
    uncapped = {"final_logit_softcapping": None} if family == "gemma3" else {}
    models = zoo(family, **uncapped), zoo(family, text_only=True, **uncapped)
    for trained_on, served_on in (models, models[::-1]):
        folder = trained_on.adapter("plain")
        trained_on.assert_matches_peft(folder)
        assert served_on.add(folder) == trained_on.add(folder)
        assert torch.allclose(served_on.peft(None, 5, 6), trained_on.peft(None, 5, 6), atol=1e-5)


@pytest.mark.parametrize("number", range(2))
def test_the_config_is_read_in_the_names_that_it_was_saved_under(zoo, number):
    wrapper, text = zoo("mistral3"), zoo("mistral3", text_only=True)
    current = wrapper.make(**in_full("model.language_model")[number])
    wrapper.assert_matches_peft(current)
    assert wrapper.add(in_old_names(wrapper, current)) == wrapper.add(current) == text.add(current)

    of_text_class = text.make(**in_full("model")[number])
    text.assert_matches_peft(of_text_class)
    assert wrapper.add(of_text_class) == text.add(of_text_class)


def test_a_name_of_another_class_selects_nothing(zoo):
    wrapper = zoo("mistral3")
    folder = wrapper.make(
        target_modules=["q_proj"],
        modules_to_save=["model.norm"],
        alpha_pattern={"^model.layers.*": 1},
    )
    wrapper.assert_matches_peft(folder)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"target_modules": r"model\.language_model\.layers\.0.*_proj"}, "target_modules leaves"),
        ({"exclude_modules": r".*language_model.*up_proj"}, "exclude_modules leaves"),
        ({"modules_to_save": ["language_model.norm"]}, "weight is missing"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_the_saved_names_is_refused(zoo, settings, reason):
    wrapper = zoo("mistral3")
    wrapper.assert_refuses(wrapper.edited(**settings), reason)


def test_qwen2_vls_old_names(zoo):
    wrapper = zoo("qwen2_vl")

    def rename(key):
        return key.replace(".model.visual", ".visual").replace(".language_model", "")

    assert wrapper.add(wrapper.edited(rename=rename)) == wrapper.add(wrapper.adapter("plain"))


def test_a_towers_tensors_are_skipped_whatever_their_kind(zoo):
    wrapper = zoo("mistral3")
    outside = [key for key in wrapper.tensors() if not key.startswith(DECODER)]
    odd = {
        f"{PREFIX}model.multi_modal_projector.mm_input_projection_weight": torch.ones(3, 3),
        f"{PREFIX}model.audio_tower.layers.0.input_max": torch.tensor(torch.inf),
    }
    read = wrapper.read(wrapper.edited(tensors=odd))
    assert read.skipped == Skipped(num_in_tower=len(outside) + 2, num_unused=0)
    assert outside
    assert read.info == wrapper.add(wrapper.edited(tensors=dict.fromkeys(outside, DROP)))


def test_an_adapter_of_the_tower_alone_is_refused(zoo):
    wrapper = zoo("mistral3")
    for saves_tables in False, True:
        folder = wrapper.make(target_modules=".*tower.*q_proj", save_embedding_layers=saves_tables)
        wrapper.assert_refuses(folder, "only the vision or audio tower")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("model.vision_tower", "model.speech_tower", "speech_tower.* is not a module"),
        ("model.language_model.layers.1", "model.language_model.layers.7", "is not a module"),
        ("model.language_model.layers.1", "model.layers.1", "names? the decoder both"),
        ("model.language_model", "language_model", "without its head"),
    ],
)
def test_any_other_key_is_refused(zoo, old, new, reason):
    wrapper = zoo("mistral3")
    folder = wrapper.edited(rename=lambda key: key.replace(PREFIX + old, PREFIX + new))
    wrapper.assert_refuses(folder, reason)


def test_a_model_that_no_wrapper_holds_knows_no_tower(llama):
    tower = {f"{PREFIX}model.visual.proj.weight": torch.ones(2, 2)}
    llama.assert_refuses(llama.edited(tensors=tower), "is not a module")


def test_the_keys_and_values_of_a_layer_that_shares_them_are_skipped(zoo):
    gemma = zoo("gemma4_text")
    dead = {
        key.replace("layers.0", "layers.2"): tensor
        for key, tensor in gemma.tensors().items()
        if re.search(r"layers\.0\.self_attn\.[kv]_proj", key)
    }
    dead[f"{PREFIX}model.layers.2.self_attn.k_norm.weight"] = torch.ones(10)
    read = gemma.read(gemma.edited(tensors=dead))
    assert read.skipped == Skipped(num_in_tower=0, num_unused=5)
    assert read.info == gemma.add(gemma.adapter("plain"))
    alone = gemma.edited(tensors=dict.fromkeys(gemma.tensors(), DROP) | dead)
    gemma.assert_refuses(alone, "layers that share another's")
