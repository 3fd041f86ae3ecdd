"""Tiny random models and adapters, saved by transformers and PEFT, and their results there."""

import copy
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.tiny_configs import CONFIGS, FAMILIES  # noqa: F401

# Token ids 0 to 255 are the bytes. These three follow.
START_TOKEN, END_TOKEN, PAD_TOKEN = 256, 257, 258
VOCAB_SIZE = 259
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def make_model(folder, family="llama", *, seed=0, dtype=torch.float32, **config_overrides) -> Path:
    """Save a random model of `CONFIGS` and its tokenizer. Overrides are the decoder's."""
    from transformers import AutoConfig

    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": START_TOKEN, "eos_token_id": END_TOKEN}
    settings = copy.deepcopy(CONFIGS[family])  # transformers writes into it
    settings.get("text_config", settings).update(tokens | config_overrides)
    config = AutoConfig.for_model(**settings)
    model = _auto_class(settings).from_config(config)
    hidden_size = config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.data = 0.2 * noise
        elif name.endswith("A_log"):  # so that a state remembers for long
            parameter.data = noise - 2
        elif "conv1d" in name:
            parameter.data = 0.6 * noise
        elif parameter.dim() == 1:
            parameter.data = 1 + 0.2 * noise
        else:
            is_table = any(table in name for table in ("embed_tokens", "wte", "lm_head"))
            parameter.data = noise * (2 if is_table else 1) / hidden_size**0.5
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 0.9, generator=generator)
    _quieten()
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def export_text_model(folder, wrapper_folder) -> Path:
    """Save a vision model's decoder and head as a model of the text class."""
    from transformers import AutoConfig, AutoModelForCausalLM

    wrapper = _load_base(wrapper_folder)
    settings = wrapper.config.text_config.to_dict()
    settings["model_type"] = re.sub(r"(_5)?_vl_text$", "", settings["model_type"])
    settings["tie_word_embeddings"] = wrapper.config.tie_word_embeddings
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    model.model.load_state_dict(wrapper.model.language_model.state_dict())
    model.lm_head.load_state_dict(wrapper.lm_head.state_dict())
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # Byte-level BPE spells each byte as a printable character.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "<|pad|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|start|>",
        eos_token="<|end|>",
        pad_token="<|pad|>",
        unk_token=None,
        chat_template=CHAT_TEMPLATE,
    )


def make_adapter(
    folder, model_folder, seed=0, *, vocab_size=None, save_embedding_layers=None, **lora_config
) -> Path:
    """Save an adapter with PEFT, every trainable tensor moved off its initial value.

    The default is rank 4 on all linear layers. `vocab_size` resizes the embedding and the head
    first.
    """
    from peft import LoraConfig, get_peft_model

    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        model = get_peft_model(
            _load_base(model_folder, vocab_size), LoraConfig(**settings | lora_config)
        )
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        if save_embedding_layers is None:
            save_embedding_layers = True if vocab_size else "auto"
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return Path(folder)


def make_medusa(folder, model_folder, version=2, heads=3, *, blocks=1, seed=0, noise=0.02) -> Path:
    """Save Medusa heads, also into a LoRA's folder. With little `noise` they repeat the token."""
    base = _load_base(model_folder)
    head = base.get_output_embeddings().weight.data
    hidden = head.shape[1]
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for i in range(heads):
        for j in range(blocks):
            tensors[f"{i}.{j}.linear.weight"] = noise * torch.randn(
                hidden, hidden, generator=generator
            )
            tensors[f"{i}.{j}.linear.bias"] = noise * torch.randn(hidden, generator=generator)
        if version == 1:
            tensors[f"{i}.{blocks}.weight"] = head + noise * torch.randn(
                head.shape, generator=generator
            )
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "medusa_lm_head.safetensors")
    config = {"medusa_num_heads": heads, "medusa_num_layers": blocks, "version": version}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def reference_model(model_folder, adapter_folder=None):
    """The model as transformers and PEFT run it in float32. Medusa heads change nothing."""
    from peft import PeftModel

    if adapter_folder is None or not (Path(adapter_folder) / "adapter_config.json").exists():
        return _load_base(model_folder)
    with warnings.catch_warnings(action="ignore"):
        base = _load_base(
            model_folder, _trained_vocab_size(Path(model_folder), Path(adapter_folder))
        )
        return PeftModel.from_pretrained(base, adapter_folder).eval()


def _trained_vocab_size(model_folder, adapter_folder):
    """PEFT leaves it to its user to resize the base as the trainer did."""
    tables = ("embed_tokens.weight", "wte.weight", "lm_head.weight", "lm_head.lora_B.weight")
    for key, tensor in load_file(adapter_folder / "adapter_model.safetensors").items():
        if re.sub(r"\.(token_adapter|base_layer)", "", key).endswith(tables):
            return len(tensor)
    trained = json.loads((adapter_folder / "adapter_config.json").read_bytes()).get(
        "trainable_token_indices"
    )
    lists = trained.values() if isinstance(trained, dict) else [trained or []]
    return max(
        [Names.of(model_folder).vocab_size, *(token + 1 for tokens in lists for token in tokens)]
    )


def reference_logprobs(model_folder, adapter_folder, token_ids) -> torch.Tensor:
    """[len(token_ids), vocabulary]: row t is the distribution of the token after `token_ids[t]`."""
    return logprobs_of(reference_model(model_folder, adapter_folder), token_ids)


@torch.no_grad()
def logprobs_of(model, token_ids) -> torch.Tensor:
    return model(input_ids=torch.tensor([list(token_ids)])).logits[0].float().log_softmax(-1)


def _auto_class(settings):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM


def _load_base(model_folder, vocab_size=None):
    _quieten()
    settings = json.loads((Path(model_folder) / "config.json").read_text())
    # The grouped implementation of experts needs aligned sizes.
    model = _auto_class(settings).from_pretrained(
        model_folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    if vocab_size not in (None, model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        _unpad(model)
    return model.eval()


def _unpad(model):
    """Forget the padding token, which is the last, and so is gone from a trimmed vocabulary."""
    model.config.get_text_config().pad_token_id = 0
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None


def _quieten():
    from transformers.utils import logging

    logging.disable_progress_bar()


_NORMS = [
    *("input_layernorm", "post_attention_layernorm", "norm", "q_norm", "k_norm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    *(
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
        "post_feedforward_layernorm_2",
    ),
    *("per_layer_projection_norm", "post_per_layer_input_norm"),
]


@dataclass(frozen=True)
class Names:
    """What a model calls its modules, and the facts that decide which variants fit it."""

    embedding: str
    attention: list[str]
    """Some of the linears that mix tokens. The first splits into heads, and the last joins them."""
    norms: list[str]
    vocab_size: int
    tied: bool
    biased: bool
    family: str = ""
    experts: str | None = None
    """The module of stacked experts."""
    router: str | None = None
    per_layer_embedding: str | None = None
    excluded: str | None = None
    """The modules that share a name with those of `attention`, and that PEFT cannot wrap."""

    @classmethod
    def of(cls, model_folder):
        config = json.loads((Path(model_folder) / "config.json").read_text())
        decoder = config.get("text_config", config)
        family, vocab_size = decoder["model_type"], decoder["vocab_size"]
        if family == "gpt2":
            attention = ["c_attn", "attn.c_proj"]
            return cls("wte", attention, ["ln_1", "ln_f"], vocab_size, True, True, family)

        is_gemma4 = family.startswith("gemma4")
        attention = ["q_proj", "v_proj", "o_proj"]
        if family == "phi3":
            attention = ["qkv_proj", "o_proj"]
        elif family.startswith("qwen3_5"):
            attention = ["q_proj", "v_proj", "in_proj_qkv", "in_proj_a", "out_proj", "o_proj"]
        elif is_gemma4:  # where the key may be the value too
            attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
        has_experts = decoder.get("num_local_experts") or decoder.get("num_experts")
        experts, router = ("experts", "router.proj") if is_gemma4 else ("mlp.experts", "mlp.gate")
        has_second_table = decoder.get("hidden_size_per_layer_input")
        return cls(
            "embed_tokens",
            attention,
            _NORMS,
            vocab_size,
            tied=config["tie_word_embeddings"],
            biased=family == "qwen2" or decoder.get("attention_bias", False),
            family=family,
            experts=experts if has_experts else None,
            router=router if has_experts else None,
            per_layer_embedding="embed_tokens_per_layer" if has_second_table else None,
            excluded=".*vision_tower.*" if config["model_type"] == "gemma4" else None,
        )

    @property
    def linears(self):
        """All that PEFT wraps as modules: fused experts take neither DoRA nor a bias."""
        return self.attention if self.peft_converts_experts else "all-linear"

    @property
    def peft_converts_experts(self):
        """Whether PEFT reads the names of single experts, and "all-linear", as the stacks."""
        return self.family in ("mixtral", "qwen3_moe")

    @property
    def tables(self):
        return [self.embedding, "lm_head"]

    def grown(self, num_added, modules_to_save=()):
        """The settings of a larger vocabulary. PEFT saves a per-layer table only if told to."""
        saved = [*modules_to_save, *filter(None, [self.per_layer_embedding])]
        return {"vocab_size": self.vocab_size + num_added, "modules_to_save": saved or None}


@dataclass(frozen=True)
class Variant:
    """Call it as `variant(folder, model_folder, seed=0)` to save an adapter of this kind."""

    lora: Callable[[Names], dict] | None
    needs: Callable[[Names], bool] = lambda names: True
    then: Callable[[Path, Path], object] = lambda folder, model_folder: None

    def fits(self, model_folder) -> bool:
        return bool(self.needs(Names.of(model_folder)))

    def __call__(self, folder, model_folder, seed=0) -> Path:
        if self.lora:
            make_adapter(folder, model_folder, seed, **self.lora(Names.of(model_folder)))
        self.then(Path(folder), Path(model_folder))
        return Path(folder)


def _on_attention(names, *more_targets, **settings):
    targets = [*names.attention, *more_targets]
    return {"target_modules": targets, "exclude_modules": names.excluded, **settings}


def _add_tokenizer(folder, model_folder):
    """Four new tokens, a template that uses one and an end token that is another."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.add_tokens(["<|turn|>", "<|think|>", "<|tool|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<|start|>", "<|turn|>").replace(
        "<|end|>", "<|stop|>"
    )
    tokenizer.save_pretrained(folder)


def split_experts(folder, model_folder):
    """Save an adapter for the experts and the router again, as transformers 4 named them."""
    model = json.loads((model_folder / "config.json").read_text())
    is_mixtral = model["model_type"] == "mixtral"
    block = "block_sparse_moe" if is_mixtral else "mlp"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    hidden, width = (
        model["hidden_size"],
        model.get("moe_intermediate_size", model["intermediate_size"]),
    )
    count = model.get("num_local_experts") or model["num_experts"]
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    generator = torch.Generator().manual_seed(
        int(sum(t.sum() for t in tensors.values()).abs() * 1e3)
    )
    for layer in range(model["num_hidden_layers"]):
        modules = {"gate": (hidden, count)}
        for expert in range(count):
            for name, shape in (
                (gate, (hidden, width)),
                (up, (hidden, width)),
                (down, (width, hidden)),
            ):
                modules[f"experts.{expert}.{name}"] = shape
        for name, (inputs, outputs) in modules.items():
            path = f"base_model.model.model.layers.{layer}.{block}.{name}"
            tensors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(
                config["r"], inputs, generator=generator
            )
            tensors[f"{path}.lora_B.weight"] = 0.1 * torch.randn(
                outputs, config["r"], generator=generator
            )
    config["target_modules"] += ["gate", gate, up, down]
    config["peft_version"] = "0.17.1"
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _block_diagonal(names):
    from peft.tuners.lora.config import BdLoraConfig

    *inputs, output = names.attention
    blocks = BdLoraConfig(target_modules_bd_a=[output], target_modules_bd_b=inputs, nblocks=2)
    return _on_attention(names, use_bdlora=blocks)


def _patterns(names):
    first, *_, last = names.attention
    return _on_attention(
        names,
        rank_pattern={rf"1\..*{first}": 9, first: 1, last: 5},
        alpha_pattern={last: 2.5, first: 3},
    )


def _on_stacks(names, *stacks):
    return {"target_modules": [], "target_parameters": [f"{names.experts}.{s}" for s in stacks]}


def _new_tokens_in_both_tables(names):
    tokens = [names.vocab_size + 1, 101, names.vocab_size]
    return _on_attention(
        names,
        trainable_token_indices={names.embedding: tokens, names.per_layer_embedding: tokens[::-1]},
        vocab_size=names.vocab_size + 2,
        save_embedding_layers=False,
    )


VARIANTS = {
    "plain": Variant(lambda n: {}),
    "rslora": Variant(
        lambda n: {"target_modules": n.linears, "use_rslora": True, "r": 5, "lora_alpha": 3}
    ),
    "patterns": Variant(_patterns),
    "one_layer": Variant(lambda n: _on_attention(n, layers_to_transform=0)),
    "dora": Variant(lambda n: {"target_modules": n.linears, "use_dora": True}),
    "dora_tables": Variant(lambda n: {"target_modules": n.tables, "use_dora": True}),
    "dora_bias": Variant(lambda n: _on_attention(n, use_dora=True, bias="all"), lambda n: n.biased),
    "lora_bias": Variant(lambda n: _on_attention(n, "lm_head", lora_bias=True)),
    "bias_lora_only": Variant(lambda n: _on_attention(n, bias="lora_only"), lambda n: n.biased),
    "bias_all": Variant(lambda n: _on_attention(n, bias="all"), lambda n: n.biased),
    "embedding": Variant(lambda n: {"target_modules": [n.embedding]}),
    "positions": Variant(lambda n: {"target_modules": ["wpe"]}, lambda n: n.embedding == "wte"),
    "head": Variant(lambda n: {"target_modules": ["lm_head"]}),
    "embedding_and_head": Variant(lambda n: _on_attention(n, *n.tables)),
    "tied_lora": Variant(
        lambda n: _on_attention(n, n.embedding, ensure_weight_tying=True), lambda n: n.tied
    ),
    "saved_embedding": Variant(lambda n: _on_attention(n, modules_to_save=[n.embedding])),
    "saved_head": Variant(lambda n: _on_attention(n, modules_to_save=["lm_head"])),
    "saved_tied": Variant(
        lambda n: _on_attention(n, modules_to_save=[n.embedding], ensure_weight_tying=True),
        lambda n: n.tied,
    ),
    "saved_norms": Variant(lambda n: _on_attention(n, modules_to_save=n.norms)),
    "trainable_tokens": Variant(lambda n: _on_attention(n, trainable_token_indices=[101, 3, 32])),
    "trainable_tokens_by_module": Variant(
        lambda n: _on_attention(
            n, trainable_token_indices={n.embedding: [101, 3], "lm_head": [7, 32, 5]}
        ),
        lambda n: not n.tied,
    ),
    "trainable_tokens_under_head_lora": Variant(
        lambda n: _on_attention(
            n,
            "lm_head",
            trainable_token_indices=[3, n.vocab_size, n.vocab_size + 1],
            **n.grown(2),
        ),
        lambda n: n.tied,
    ),
    "larger_vocabulary_tied": Variant(
        lambda n: _on_attention(n, ensure_weight_tying=True, **n.grown(2, [n.embedding])),
        lambda n: n.tied,
    ),
    "larger_vocabulary": Variant(
        lambda n: _on_attention(n, **n.grown(4, n.tables)),
        then=_add_tokenizer,
    ),
    "larger_vocabulary_lora": Variant(lambda n: _on_attention(n, *n.tables, **n.grown(6))),
    "larger_vocabulary_dora": Variant(
        lambda n: {"target_modules": n.tables, "use_dora": True, **n.grown(3)}
    ),
    "larger_vocabulary_tokens": Variant(
        lambda n: _on_attention(n, trainable_token_indices=[3, n.vocab_size + 1], **n.grown(2))
    ),
    "smaller_vocabulary": Variant(
        lambda n: _on_attention(n, *n.tables, vocab_size=n.vocab_size - 1)
    ),
    "per_layer_embedding": Variant(
        lambda n: {"target_modules": [n.per_layer_embedding]}, lambda n: n.per_layer_embedding
    ),
    "per_layer_dora": Variant(
        lambda n: {"target_modules": [n.per_layer_embedding], "use_dora": True},
        lambda n: n.per_layer_embedding,
    ),
    "per_layer_tokens": Variant(_new_tokens_in_both_tables, lambda n: n.per_layer_embedding),
    "block_diagonal": Variant(_block_diagonal, lambda n: n.embedding != "wte"),
    "router": Variant(
        lambda n: {"target_modules": [], "target_parameters": [f"{n.router}.weight"]},
        lambda n: n.experts,
    ),
    "experts_fused": Variant(
        lambda n: _on_stacks(n, "down_proj", "gate_up_proj"), lambda n: n.experts
    ),
    "experts_gate_up": Variant(lambda n: _on_stacks(n, "gate_up_proj"), lambda n: n.experts),
    "experts_split": Variant(_on_attention, lambda n: n.peft_converts_experts, then=split_experts),
    "medusa_v1": Variant(
        None, then=lambda folder, model: make_medusa(folder, model, 1, 2, blocks=2)
    ),
    "medusa_v2": Variant(None, then=lambda folder, model: make_medusa(folder, model, 2, 3)),
    "medusa_with_lora": Variant(
        lambda n: {}, then=lambda folder, model: make_medusa(folder, model, 2, 2)
    ),
}
