"""Adapters as people really save them: each equals the clean one, or is refused with a cause."""

import dataclasses
import io
import json
import os

import peft
import pytest
import torch
from safetensors.torch import save

from lora_serve.adapters import limits
from lora_serve.adapters.peft import config
from lora_serve.errors import AdapterError
from tests import tiny
from tests.adapters.zoo import CONFIG, DROP, PREFIX, WEIGHTS, Q

A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
SHARD = "adapter_model-00001-of-00001.safetensors"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1182680\n"


def pickled(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "change",
    [
        {"base_model_name_or_path": "/home/me/model"},
        {
            "base_model_name_or_path": "unsloth/model-bnb-4bit",
            "auto_mapping": {"unsloth_fixed": True},
        },
        {"base_model_name_or_path": None, "task_type": None, "fan_in_fan_out": None},
        {"rank_pattern": None, "alpha_pattern": None, "use_rslora": None, "modules_to_save": []},
        {"a_later_option": None, "a_later_switch": False, "a_later_config": {}},
        {
            "fan_in_fan_out": True,
            "lora_dropout": 0.1,
            "inference_mode": False,
            "init_lora_weights": "gaussian",
        },
        {"enable_lora": None, "merge_weights": False},
        {"peft_type": DROP},
        {"unsloth_training_method": "qlora"},
        {"r": 4.0, "lora_alpha": 6.0},
        {"lora_alpha": 3, "use_rslora": True},
        {"r": 99, "rank_pattern": {".*_proj": 4}},
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"target_modules": r"model\.layers\.\d{1,3}\..*_proj"},
        {
            "target_modules": [
                f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down", "qkv")
            ]
        },
        {"rename": lambda key: f"_orig_mod.{key}"},
        {"rename": lambda key: key.replace(PREFIX, f"{PREFIX}_orig_mod.")},
        {"rename": lambda key: key.replace(".self_attn", "._checkpoint_wrapped_module.self_attn")},
        {"rename": lambda key: f"module.{key}"},
        {"rename": lambda key: key.removeprefix(PREFIX)},
        {"rename": lambda key: key.replace(".weight", ".default.weight")},
        {
            "tensors": {
                f"{Q}.lora_velora_embed": torch.ones(3),
                f"{Q}.lora_monteclora_sampler.n": torch.tensor(1),
            }
        },
        {
            "files": {
                "training_args.bin": b"junk",
                "optimizer.pt": b"junk",
                "._x.safetensors": b"junk",
            }
        },
        {"files": {"adapter_model.bin": b"an older save"}},
    ],
    ids=lambda change: ",".join(change),
)
def test_it_is_the_same_adapter(llama, change):
    assert llama.add(llama.edited(**change)) == llama.add(llama.adapter("plain"))


@pytest.mark.parametrize("variant", ["dora_tables", "lora_bias", "saved_norms", "trainable_tokens"])
def test_the_keys_of_a_whole_state_dict(llama, variant):
    """What `model.state_dict()` holds for the adapter, before PEFT strips its name."""
    state = tiny.reference_model(llama.folder, llama.adapter(variant)).state_dict()
    data = save({key: tensor.clone() for key, tensor in state.items() if "default" in key})
    assert llama.add(llama.edited(variant, files={WEIGHTS: data})) == llama.add(
        llama.adapter(variant)
    )


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("model.safetensors", save),
        ("adapter_model.bin", pickled),
        (
            "adapter_model.bin",
            lambda tensors: pickled(tensors, _use_new_zipfile_serialization=False),
        ),
        (
            "adapter_model.bin",
            lambda tensors: pickled({k: v.t().contiguous().t() for k, v in tensors.items()}),
        ),
    ],
)
def test_other_weight_files(llama, name, write):
    folder = llama.edited(files={WEIGHTS: DROP, name: write(llama.tensors())})
    assert llama.add(folder) == llama.add(llama.adapter("plain"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(llama, encoding):
    text = (llama.adapter("plain") / CONFIG).read_text().replace("\n", "\r\n")
    assert llama.add(llama.edited(files={CONFIG: text.encode(encoding)})) == llama.add(
        llama.adapter("plain")
    )


def test_every_setting_of_the_installed_peft_has_a_rule():
    known = {*config._HARMLESS, *config._REFUSED, *config.LoraSettings.model_fields}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        *(
            ({"init_lora_weights": init}, "path_initial_model")
            for init in ("pissa", "pissa_niter_4", "olora")
        ),
        *(
            ({"init_lora_weights": init}, f"{init}.*changed base")
            for init in ("corda", "lora_ga", "loftq", "new")
        ),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication.*merge"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"kasa_config": {"beta": 1e-4}}, "kasa_config"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        ({"enable_lora": [True, False, True]}, "enable_lora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"a_later_switch": True}, "unknown setting 'a_later_switch'.*--ignore-adapter-settings"),
        ({"peft_type": "PeftType.LORA"}, 'write "LORA"'),
        ({"peft_type": "PeftType.LORA_X"}, "only LORA is served"),
        ({"files": {CONFIG: {"lora_alpha": 16}}}, 'has no r.*add "r": 4'),
        (
            {"files": {CONFIG: {"architectures": ["X"], "model_type": "llama"}}},
            "is a model's config.json",
        ),
        (
            {"files": {WEIGHTS: DROP, "adapter_model.bin": save({A: torch.ones(1)})}},
            f"rename it to {WEIGHTS}",
        ),
        (
            {"files": {WEIGHTS: pickled({A: torch.ones(1)})}},
            "torch.save's, name it adapter_model.bin",
        ),
        (
            {"files": {WEIGHTS: DROP, SHARD: b"x", "optimizer.pt": b"x"}},
            f"read from '{SHARD}'; .* one file",
        ),
        ({"rename": lambda key: key.replace("model.layers", "layers")}, "without its head"),
        (
            {"tensors": {f"{PREFIX}v_head.summary.weight": torch.ones(1, 42)}},
            "heads of other tasks",
        ),
        ({"lora_alpha": DROP}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": True}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"r": 8}, "r gives .* rank 8, but its tensors have rank 4"),
        ({"r": 0}, "r: "),
        ({"rank_pattern": {"v_proj": 2}}, "rank_pattern gives .*v_proj rank 2"),
        ({"alpha_pattern": {"q_proj(": 2}}, "alpha_pattern.*not a regular expression"),
        ({"use_dora": True}, "use_dora is set, but .* missing"),
        ({"lora_bias": True}, "lora_bias is set"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight is missing"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices is set"),
        ({"target_modules": ["q_proj"]}, "target_modules leaves it out"),
        ({"exclude_modules": ".*q_proj"}, "exclude_modules leaves it out"),
        (
            {"original": "rslora", "target_modules": [], "layers_to_transform": 0},
            "layers_to_transform",
        ),
        ({"original": "dora", "use_dora": False}, "use_dora is not set"),
        ({"original": "trainable_tokens", "trainable_token_indices": None}, "is not set"),
        ({"original": "trainable_tokens", "trainable_token_indices": [1, 1, 2]}, "distinct"),
        (
            {"original": "trainable_tokens", "trainable_token_indices": [1, 2, 259]},
            "rows of lm_head were not",
        ),
        ({"original": "larger_vocabulary_tokens", "trainable_token_indices": [3, 261]}, "below"),
        ({"original": "block_diagonal", "use_bdlora": None}, "has shape"),
        ({"tensors": {B: DROP}}, "q_proj.lora_B is missing"),
        ({"tensors": {A: torch.ones(4, 64)}}, r"\[4, 64\].*\[4, 42\].*another model"),
        ({"tensors": {A: torch.ones(0)}}, "size 0.*DeepSpeed"),
        ({"tensors": {A: torch.ones(4, 42, dtype=torch.int8)}}, "I8"),
        ({"tensors": {f"{Q}.lora_A.default.weight": torch.ones(4, 42)}}, "saved twice"),
        ({"tensors": {f"{Q}.lora_diag": torch.ones(4)}}, "lora_diag"),
        ({"tensors": {f"{Q}.base_layer.bias": torch.ones(60)}}, "q_proj.bias cannot be applied"),
        ({"tensors": {f"{Q}.base_layer.weight": torch.ones(60, 42)}}, "whole linear layer"),
        (
            {"tensors": {f"{PREFIX}lm_head.weight": torch.ones(100, 42)}},
            "100 tokens.*another model",
        ),
        ({"rename": lambda key: key.replace("layers.1", "layers.2")}, "layers.2.* is not a module"),
        (
            {"rename": lambda key: key.replace("model.layers", "language_model.layers")},
            "language_model",
        ),
        ({"rename": lambda key: key.replace("lora_A", "lora_a")}, "torchtune"),
        ({"files": {WEIGHTS: LFS_POINTER}}, "Git LFS pointer"),
        ({"files": {WEIGHTS: DROP, "adapter_model.bin": LFS_POINTER}}, "Git LFS pointer"),
        ({"files": {WEIGHTS: b""}}, "is empty"),
        ({"files": {WEIGHTS: save({})}}, "holds no tensors"),
        ({"files": {WEIGHTS: b"<!DOCTYPE html><html>Not found</html>"}}, "not a safetensors file"),
        ({"files": {WEIGHTS: DROP}}, "no weights"),
        (
            {"files": {WEIGHTS: DROP, "adapter_model.bin": pickled({"a": [1]})}},
            "more than plain tensors",
        ),
        ({"files": {CONFIG: ""}}, "is empty"),
        ({"files": {CONFIG: "[]"}}, "JSON object"),
        ({"files": {CONFIG: "[" * 100_000}}, "not valid JSON"),
        ({"files": {CONFIG: '{"r": 4, "lora_alpha": 6, "lora_alpha": 8}'}}, "two values"),
        ({"files": {CONFIG: DROP}}, "no adapter_config.json"),
        ({"files": {CONFIG: DROP, "adapter_0.pt": b""}}, "torchtune"),
        ({"files": {CONFIG: {"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}}}, "mlx-lm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_with_the_cause(llama, change, reason):
    llama.assert_refuses(llama.edited(**change), reason)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_only_finite_values_pass(llama, dtype):
    tensor = torch.ones(60, 4, dtype=dtype)
    tensor[0, :2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype)
    llama.add(llama.edited(tensors={B: tensor}))
    for value in torch.nan, -torch.nan, torch.inf, -torch.inf:
        tensor[-1, -1] = value
        llama.assert_refuses(llama.edited(tensors={B: tensor}), "q_proj.lora_B holds NaN")


@pytest.mark.parametrize("kept", [3, 8, 200, -1])
def test_a_cut_file(llama, kept):
    data = (llama.adapter("plain") / WEIGHTS).read_bytes()
    llama.assert_refuses(llama.edited(files={WEIGHTS: data[:kept]}), "cut short")


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, "chat_template.jinja"])
def test_a_link_to_nothing(llama, name):
    folder = llama.edited()
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/1f0a")
    llama.assert_refuses(folder, f"{name} is a link to a file that does not exist")


def test_a_link_to_nothing_that_is_not_read_is_harmless(llama):
    folder = llama.edited()
    (folder / "adapter_model.bin").symlink_to("../../blobs/1f0a")
    assert llama.add(folder) == llama.add(llama.adapter("plain"))


def test_the_operator_can_excuse_unknown_settings_only(llama):
    ignored = {"ignored_settings": ["trainer_step", "lora_alpha", "layer_replication"]}
    assert llama.read(llama.edited(trainer_step=0), **ignored).info == llama.add(
        llama.adapter("plain")
    )
    for change in {"trainer_epoch": 1}, {"layer_replication": [[0, 2]]}:
        with pytest.raises(AdapterError, match=next(iter(change))):
            llama.read(llama.edited(**change), **ignored)


def test_a_full_model(llama):
    llama.assert_refuses(llama.folder, "full model")
    weights = (llama.folder / "model.safetensors").read_bytes()
    llama.assert_refuses(llama.edited(files={WEIGHTS: weights}), "full model")


def test_an_adapter_of_another_family(llama, zoo):
    llama.assert_refuses(
        zoo("gpt2").adapter("plain"), "transformer.h.0.* is not a module of this llama"
    )


def test_a_training_run_points_at_its_checkpoint(llama, tmp_path):
    llama.edited().rename(tmp_path / "checkpoint-500")
    llama.assert_refuses(tmp_path, "subfolder 'checkpoint-500'")


def test_a_pickle_cannot_run_code(llama, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = {WEIGHTS: DROP, "adapter_model.bin": pickled({A: MakesFolder()})}
    llama.assert_refuses(llama.edited(files=files), "more than plain tensors")
    assert not (tmp_path / "ran").exists()


def test_a_pipe_is_never_opened(llama):
    folder = llama.edited(files={WEIGHTS: DROP})
    os.mkfifo(folder / WEIGHTS)
    llama.assert_refuses(folder, "no weights")


@pytest.mark.parametrize(
    ("name", "size", "reason"),
    [
        (WEIGHTS, limits.WEIGHT_BYTES + 1, "over the limit"),
        (WEIGHTS, limits.WEIGHT_BYTES, "too long"),
        (CONFIG, limits.CONFIG_BYTES + 1, "over the limit"),
        ("tokenizer.json", limits.TOKENIZER_BYTES + 1, "over the limit"),
    ],
)
def test_a_huge_file_is_refused_unread(llama, name, size, reason):
    folder = llama.edited()
    with open(folder / name, "ab") as file:
        file.truncate(size)  # sparse
    llama.assert_refuses(folder, reason)
    (folder / name).unlink()


def test_a_small_pickle_of_a_huge_tensor(llama):
    files = {
        WEIGHTS: DROP,
        "adapter_model.bin": pickled({A: torch.ones(1).expand(1 << 20, 1 << 20)}),
    }
    llama.assert_refuses(llama.edited(files=files), "unpacks to")


def test_the_rank_limit(llama):
    def of_rank(rank):
        weights = save({A: torch.ones(rank, 42), B: torch.ones(60, rank)})
        return llama.edited(r=rank, files={WEIGHTS: weights})

    assert llama.add(of_rank(limits.RANK)).num_parameters == 102 * limits.RANK
    llama.assert_refuses(of_rank(limits.RANK + 1), f"r: .*{limits.RANK}")


@pytest.mark.parametrize(
    "change",
    [
        {"target_modules": r"(.|..|\w)*(.|..|\w)*(.*)\3\d\d\d"},
        {"alpha_pattern": {r"((a{1000}){1000}){1000}": 1}},
        {"alpha_pattern": {"(" * 5000 + ")" * 5000: 1}},
        {"alpha_pattern": {f"x{index}.*": 1 for index in range(50_000)}},
    ],
    ids=["backtracking", "repeats", "nesting", "many"],
)
def test_costly_patterns(llama, monkeypatch, change):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    llama.assert_refuses(llama.edited(**change), "costs too much")


def test_a_plain_name_for_every_module_costs_no_matching(llama, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0)
    names = json.loads((llama.adapter("plain") / CONFIG).read_text())["target_modules"]
    folder = llama.edited(lora_alpha=1, alpha_pattern=dict.fromkeys(names, 6))
    assert llama.add(folder) == llama.add(llama.adapter("plain"))
