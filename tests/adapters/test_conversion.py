"""The corners of conversion. `test_serving` runs every ordinary variant through the engine."""

import math

import pytest
import torch
from safetensors.torch import load_file, save

from lora_serve.adapters.canonical import tensors_of
from lora_serve.adapters.peft.known_faults import known_peft_fault
from lora_serve.checkpoint.spec import Role, Site
from tests import tiny
from tests.adapters.formula import canonical_logprobs
from tests.adapters.zoo import DROP, PREFIX, Q, old_layout, prompt, update_json
from tests.tiny_configs import WRAPPERS

HEAD_COPY = f"{PREFIX}lm_head.base_layer.weight"
EMBEDDING_COPY = f"{PREFIX}model.embed_tokens.base_layer.weight"
MEDUSA_FILE = "medusa_lm_head.safetensors"


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *WRAPPERS])
def test_the_canonical_form_of_every_variant_computes_what_peft_does(zoo, family):
    model = zoo(family)
    for variant in model.variants:
        model.assert_matches_peft(model.adapter(variant))


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 0},
        {"lora_alpha": 2.5, "use_rslora": True, "rank_pattern": {"q_proj": 7}},
        {"alpha_pattern": {"^model.layers.1.*": 1, "q_proj": 20, "proj": 50, "[kv]_proj": 9}},
        {"alpha_pattern": {"q.proj": 20, "1.mlp.up_proj": 1}},
        {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["k_proj"]},
        {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]},
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["v_proj.weight"],
            "alpha_pattern": {"weight": 1},
        },
        {"target_modules": ["q_proj"], "modules_to_save": ["score", "norm"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [5]}},
        {"target_modules": ["q_proj"], "init_lora_weights": "orthogonal"},
        {"target_modules": ["q_proj"], "velora_config": {}},
        {"target_modules": ["lm_head"], "use_dora": True, "vocab_size": 250},
        {"target_modules": ["lm_head"], "lora_bias": True, "vocab_size": 250},
    ],
    ids=str,
)
def test_settings_mean_what_they_do_in_peft(llama, settings):
    llama.assert_matches_peft(llama.make(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": {"embed_tokens": [3, 101]}},
        {"trainable_token_indices": {"embed_tokens": [3, 101], "lm_head": [3, 101]}},
        {"trainable_token_indices": {"embed_tokens": [3, 101], "lm_head": [7]}},
        {"trainable_token_indices": {"lm_head": [7]}},
        {"modules_to_save": ["embed_tokens"], "vocab_size": 262},
        {"modules_to_save": ["lm_head"], "vocab_size": 262},
        {"vocab_size": 262},
        {"lora_bias": True, "bias": "all"},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "vocab_size": 261},
        {
            "modules_to_save": ["lm_head"],
            "ensure_weight_tying": True,
            "save_embedding_layers": True,
        },
        {"target_modules": ["lm_head"], "trainable_token_indices": [3, 101]},
        {"target_modules": ["lm_head"], "trainable_token_indices": [260, 259], "vocab_size": 261},
        {
            "trainable_token_indices": [3, 259, 260],
            "vocab_size": 261,
            "save_embedding_layers": False,
        },
    ],
    ids=str,
)
def test_a_tied_model_shares_what_peft_shares(zoo, settings):
    qwen = zoo("qwen2")
    qwen.assert_matches_peft(qwen.make(**{"target_modules": ["q_proj"]} | settings))


def test_trainable_tokens_under_dora_on_a_tied_head_are_refused(zoo):
    qwen = zoo("qwen2")
    folder = qwen.make(target_modules=["lm_head"], trainable_token_indices=[3], use_dora=True)
    qwen.assert_refuses(folder, "has DoRA")


@pytest.mark.parametrize("side", ["embed_tokens", "lm_head"])
def test_trainable_tokens_that_differ_between_the_sides_of_a_tied_weight_are_refused(zoo, side):
    qwen = zoo("qwen2")
    tensors = qwen.tensors("larger_vocabulary_tokens")
    (key,) = [key for key in tensors if f"{side}.token_adapter.trainable_tokens" in key]
    folder = qwen.edited("larger_vocabulary_tokens", tensors={key: tensors[key] * 1.5})
    qwen.assert_refuses(folder, "saved with different trainable tokens")


def test_new_tokens_without_a_saved_table_must_all_be_trainable(llama):
    def grown(head_tokens):
        tokens = {"embed_tokens": [259, 260], "lm_head": head_tokens}
        return llama.make(
            trainable_token_indices=tokens, vocab_size=261, save_embedding_layers=False
        )

    llama.assert_matches_peft(grown([260, 259]))
    llama.assert_refuses(grown([260]), "new rows of lm_head were not saved")


def call_the_head_tied(folder):
    update_json(folder / "config.json", tie_word_embeddings=True)


def test_a_tied_config_over_two_different_tables(zoo):
    model = zoo("llama", edit_base=call_the_head_tied)
    for variant in "trainable_tokens", "larger_vocabulary_lora":
        model.assert_matches_peft(model.adapter(variant))
    copy = model.tensors("embedding")[EMBEDDING_COPY]
    copy[101] += 0.3
    model.assert_matches_peft(model.edited("embedding", tensors={EMBEDDING_COPY: copy}))
    unsaved = model.make(trainable_token_indices=[259], vocab_size=260, save_embedding_layers=False)
    model.assert_refuses(unsaved, "resizing the vocabulary tied lm_head")


def test_a_saved_position_table_is_served(zoo):
    gpt2 = zoo("gpt2")
    gpt2.assert_matches_peft(gpt2.make(target_modules=["c_attn"], modules_to_save=["wpe"]))


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("qwen3_5_text", "layers.1.self_attn.q_proj"),
        ("qwen3_5_text", "layers.0.linear_attn.in_proj_qkv"),
        ("qwen3_5_text", "layers.0.input_layernorm"),
        ("gemma4_moe", "layers.1.self_attn.k_proj"),
    ],
)
def test_an_unchanged_copy_of_a_fused_linear_or_an_offset_norm_is_not_kept(zoo, family, module):
    model = zoo(family)
    weight = tiny.reference_model(model.folder).model.get_submodule(module).weight.data
    key = f"{PREFIX}model.{module}.base_layer.weight"
    plain = model.add(model.adapter("plain"))
    assert model.add(model.edited(tensors={key: weight})) == plain
    changed = model.edited(tensors={key: weight.roll(1, dims=0)})
    if weight.dim() == 1:
        assert model.add(changed) != plain
    else:
        model.assert_refuses(changed, "replaces a whole linear")


def test_a_saved_16_bit_norm_gets_its_offset_in_float32(zoo):
    qwen = zoo("qwen3_5_text")
    halved = {key: tensor.bfloat16() for key, tensor in qwen.tensors("saved_norms").items()}
    qwen.assert_matches_peft(qwen.edited("saved_norms", tensors=halved))


def test_added_tokens_need_their_rows_of_the_per_layer_table_too(zoo):
    gemma = zoo("gemma4_text")
    folder = gemma.make(target_modules=["q_proj"], vocab_size=261)
    gemma.assert_refuses(folder, "embed_tokens_per_layer were not saved; .* in modules_to_save")


def test_a_delta_nets_convolution_cannot_be_replaced(zoo):
    qwen = zoo("qwen3_5_text")
    folder = qwen.make(target_modules=["q_proj"], modules_to_save=["conv1d"])
    qwen.assert_refuses(folder, "conv1d cannot be adapted; merge")


def test_single_experts_beside_a_shared_one_are_the_stacks_in_parts(zoo):
    qwen = zoo("qwen3_5_moe_text")
    tensors = {}
    for key, tensor in qwen.tensors("experts_gate_up").items():
        tensors[key] = DROP
        for expert in range(5):
            parts = (
                [tensor.chunk(5)[expert]] * 2 if "lora_A" in key else tensor[:, expert::5].chunk(2)
            )
            for name, part in zip(("gate_proj", "up_proj"), parts, strict=True):
                tensors[key.replace("experts.", f"experts.{expert}.{name}.")] = part
    single = qwen.edited(
        "experts_gate_up",
        tensors=tensors,
        target_modules=["gate_proj", "up_proj"],
        target_parameters=DROP,
    )
    qwen.assert_matches_peft(single, reference=qwen.adapter("experts_gate_up"))
    assert "skips this model's experts" in known_peft_fault(single, qwen.base.spec)


def test_an_unchanged_copy_of_the_head_is_not_kept(llama):
    without = llama.edited("head", tensors={HEAD_COPY: DROP})
    assert llama.add(llama.adapter("head")) == llama.add(without)


def test_a_changed_copy_replaces_only_its_changed_rows_on_both_tied_sides(zoo):
    qwen = zoo("qwen2")
    copy = qwen.tensors("head")[HEAD_COPY]
    copy[[101, 7]] += 0.3
    folder = qwen.edited("head", tensors={HEAD_COPY: copy})
    qwen.assert_matches_peft(folder)
    updates = qwen.store.load(qwen.add(folder), qwen.base).updates
    assert [updates[Site(role)].rows.ids.tolist() for role in (Role.EMBEDDING, Role.HEAD)] == [
        [7, 101]
    ] * 2


def test_tied_copies_that_disagree_are_refused(zoo):
    qwen = zoo("qwen2")
    changed = qwen.tensors("embedding_and_head")[HEAD_COPY] + 1
    qwen.assert_refuses(qwen.edited("embedding_and_head", tensors={HEAD_COPY: changed}), "ties")


def test_added_tokens_need_their_rows(llama):
    for key in HEAD_COPY, EMBEDDING_COPY:
        llama.assert_refuses(
            llama.edited("larger_vocabulary_lora", tensors={key: DROP}), "save_embedding_layers"
        )


def test_factors_and_copies_must_agree_on_the_vocabulary(llama):
    key = f"{PREFIX}lm_head.lora_B.weight"
    llama.assert_refuses(
        llama.edited("head", tensors={key: llama.tensors("head")[key][:-1]}), "disagree"
    )


def test_a_trimmed_vocabulary_needs_no_copies(llama):
    bare = llama.edited("smaller_vocabulary", tensors={HEAD_COPY: DROP, EMBEDDING_COPY: DROP})
    llama.assert_matches_peft(bare, reference=llama.adapter("smaller_vocabulary"))


def test_sixteen_bit_factors_stay_in_sixteen_bits(llama):
    folder = llama.edited(
        tensors={key: tensor.bfloat16() for key, tensor in llama.tensors().items()}
    )
    llama.assert_matches_peft(folder)
    info = llama.add(folder)
    assert {tensor.dtype for tensor in tensors_of(llama.store.load(info, llama.base))} == {
        torch.bfloat16
    }
    assert info.num_parameters == sum(tensor.numel() for tensor in llama.tensors().values())


def test_dora_on_a_sixteen_bit_base_and_in_several_blocks(zoo, monkeypatch):
    monkeypatch.setattr("lora_serve.adapters.convert.linear._BLOCK_ELEMENTS", 500)
    model = zoo("qwen2", dtype=torch.bfloat16)
    for variant in "dora", "larger_vocabulary_dora":
        model.assert_matches_peft(model.adapter(variant))


def test_the_old_fused_layout_is_told_by_its_shapes(zoo):
    mixtral = zoo("mixtral")
    old = mixtral.edited(
        "experts_fused", tensors=old_layout(mixtral.tensors("experts_fused")), peft_version=DROP
    )
    assert mixtral.add(old) == mixtral.add(mixtral.adapter("experts_fused"))


def test_a_square_fused_parameter_is_told_by_the_peft_version(zoo):
    model = zoo("qwen3_moe", moe_intermediate_size=21)
    current = model.adapter("experts_gate_up")
    model.assert_matches_peft(current)
    tensors = old_layout(model.tensors(current))
    for version in "0.18.1", "0.19.0", "0.18.2.dev0@UNKNOWN":
        assert model.add(model.edited(current, tensors=tensors, peft_version=version)) == model.add(
            current
        )
    for version in DROP, "0.19.1.dev0", "0.19.1.dev0@1f0a", "UNKNOWN":
        model.assert_refuses(
            model.edited(current, tensors=tensors, peft_version=version), "peft_version"
        )


def test_per_expert_rslora_follows_the_formula_where_peft_does_not(zoo):
    mixtral = zoo("mixtral")
    stabilised = mixtral.edited(
        "experts_split", use_rslora=True, lora_alpha=6 / math.sqrt(4), lora_dropout=0.05
    )
    mixtral.assert_matches_peft(stabilised, reference=mixtral.adapter("experts_split"))


def test_an_expert_saved_in_both_layouts_is_refused(zoo):
    mixtral = zoo("mixtral")
    mixtral.assert_refuses(
        mixtral.edited("experts_split", tensors=mixtral.tensors("experts_fused")), "both"
    )


def test_a_saved_router_becomes_factors(zoo):
    mixtral = zoo("mixtral")
    weight = torch.randn(5, 42, generator=torch.Generator().manual_seed(0))
    routers = {f"{PREFIX}model.layers.{layer}.mlp.gate.weight": weight for layer in (0, 1)}
    saved = mixtral.edited("one_layer", tensors=routers, modules_to_save=["gate"])
    reference = tiny.reference_model(mixtral.folder, mixtral.adapter("one_layer"))
    for layer in reference.base_model.model.model.layers:
        layer.mlp.gate.weight.data = weight
    assert (
        mixtral.logprobs(mixtral.add(saved)) - tiny.logprobs_of(reference, prompt())
    ).abs().max() < 1e-4


def test_the_comparison_sees_a_wrong_scale(llama):
    adapter = llama.store.load(llama.add(llama.edited(lora_alpha=6.1)), llama.base)
    wrong = canonical_logprobs(llama.folder, llama.base, adapter, prompt())
    assert (wrong - llama.peft(llama.adapter("plain"), *prompt())).abs().max() > 1e-2


def test_medusa_heads_are_counted_from_the_tensors(llama):
    saved = load_file(llama.adapter("medusa_v1") / MEDUSA_FILE)
    wrong_config = {"config.json": {"medusa_num_heads": 9, "medusa_num_layers": 1}}
    adapter = llama.store.load(llama.add(llama.edited("medusa_v1", files=wrong_config)), llama.base)
    assert not adapter.updates
    assert [len(head.blocks) for head in adapter.medusa_heads] == [2, 2]
    assert torch.equal(adapter.medusa_heads[1].output, saved["1.2.weight"])
    assert torch.equal(adapter.medusa_heads[1].blocks[1][0], saved["1.1.linear.weight"])
    assert torch.equal(adapter.medusa_heads[0].blocks[1][1], saved["0.1.linear.bias"])


def test_more_than_ten_medusa_heads_keep_their_order(llama):
    folder = tiny.make_medusa(llama.new_folder(), llama.folder, 2, 12)
    heads = llama.store.load(llama.add(folder), llama.base).medusa_heads
    saved = load_file(folder / MEDUSA_FILE)
    assert [head.output for head in heads] == [None] * 12
    assert all(
        torch.equal(head.blocks[0][1], saved[f"{i}.0.linear.bias"]) for i, head in enumerate(heads)
    )


def test_medusa_heads_in_a_pickle_or_among_the_lora_tensors(llama):
    original = llama.adapter("medusa_with_lora")
    heads = load_file(original / MEDUSA_FILE)
    pickled = llama.edited(original, files={MEDUSA_FILE: DROP})
    torch.save(heads, pickled / "medusa_lm_head.pt")
    inside = {f"{PREFIX}medusa_head.{key}": tensor for key, tensor in heads.items()}
    together = llama.edited(
        original, tensors=inside, files={MEDUSA_FILE: DROP, "config.json": DROP}
    )
    assert llama.add(pickled) == llama.add(together) == llama.add(original)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"0.0.linear.bias": DROP}, "bias is missing"),
        ({"1.2.weight": DROP}, "differ in their layers"),
        ({"5.0.linear.weight": torch.ones(42, 42)}, "no Medusa head"),
        ({"0.0.linear.weight": torch.ones(64, 64)}, "another model"),
        ({"0.2.weight": torch.ones(300, 42)}, "another model"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 42)}, "no adapter_config.json"),
    ],
)
def test_broken_medusa_heads_are_refused(llama, change, reason):
    tensors = load_file(llama.adapter("medusa_v1") / MEDUSA_FILE) | change
    data = save({key: tensor for key, tensor in tensors.items() if tensor is not DROP})
    llama.assert_refuses(llama.edited("medusa_v1", files={MEDUSA_FILE: data}), reason)
