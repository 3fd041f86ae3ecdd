"""Tiny models and their adapters, each made once, and ways to save an adapter with changes."""

import json
import re
import shutil
import warnings
from functools import cache, cached_property
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_serve.adapters.reader import read_adapter
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import AdapterError
from tests import tiny
from tests.adapters.formula import canonical_logprobs

PREFIX = "base_model.model."
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
DROP = object()


def update_json(path, **settings):
    """`DROP` removes a setting."""
    updated = json.loads(path.read_text()) | settings
    path.write_text(json.dumps({key: value for key, value in updated.items() if value is not DROP}))


def prompt(vocab_size=tiny.VOCAB_SIZE):
    """It holds the trainable tokens and the vocabulary's last, and outruns the sliding window."""
    return [*b"Hello, e\x03\x07", vocab_size - 1, vocab_size - 2, *b" there"]


def old_layout(tensors, experts=5):
    """As PEFT up to 0.19.0 saved them: expert e's update is (B[:, e::E] @ A[e*r:(e+1)*r])ᵀ."""
    old = {}
    for key, a in tensors.items():
        if "lora_A" in key:
            b = tensors[b_key := key.replace("lora_A", "lora_B")]
            old[key] = torch.cat([b[:, e::experts].t() for e in range(experts)])
            old[b_key] = torch.empty(a.shape[1], len(a))
            for e, block in enumerate(a.chunk(experts)):
                old[b_key][:, e::experts] = block.t()
    return old


def in_old_names(model, folder):
    """Save an adapter of Gemma 3's or Mistral 3's wrapper as transformers 4.51 named things."""

    def rename(text):
        text = text.replace("model.language_model", "language_model.model")
        return re.sub(r"model\.(vision_tower|multi_modal_projector)", r"\1", text)

    def rename_key(key):
        name = rename(key.removeprefix(PREFIX))
        return PREFIX + re.sub("^lm_head", "language_model.lm_head", name)

    config = rename((folder / CONFIG).read_text())
    return model.edited(folder, rename=rename_key, files={CONFIG: config})


def as_tinker_saves_it(model):
    """Return an adapter of Qwen3.5 in Tinker's form, and the same one in PEFT's.

    Tinker's q, k and v have an A each. Side by side they are one LoRA of three times the rank.
    """
    targets = ["in_proj_qkv", "in_proj_z", "lm_head"]
    patterns = {"rank_pattern": {"in_proj_qkv": 12}, "alpha_pattern": {"in_proj_qkv": 18}}
    folder = model.make(target_modules=targets, save_embedding_layers=False, **patterns)
    net = model.base.spec.layers[0].mixer
    widths = [net.num_kv_heads * net.key_dim] * 2 + [net.num_heads * net.value_dim]
    fused = {}
    split = {}
    for key, tensor in model.tensors(folder).items():
        if "in_proj_qkv" not in key:
            continue
        parts = tensor.chunk(3) if "lora_A" in key else [b[:, :4] for b in tensor.split(widths)]
        fused[key] = tensor if "lora_A" in key else torch.block_diag(*parts)
        split[key] = DROP
        split |= {key.replace("qkv", name): part for name, part in zip("qkv", parts, strict=True)}

    head = "model.embed_tokens" if model.base.spec.tie_word_embeddings else "lm_head"
    tinkers = model.edited(
        folder,
        tensors=split,
        rename=lambda key: key.replace("lm_head", head),
        target_modules=["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", head.split(".")[-1]],
        rank_pattern={},
        alpha_pattern={},
    )
    return tinkers, model.edited(folder, tensors=fused)


class Model:
    def __init__(self, root, family, edit_base=lambda folder: None, text_only=False, **overrides):
        """With `text_only`, the model is the export of a vision model's decoder."""
        self.root = root
        self.folder = tiny.make_model(root / "base", family, **overrides)
        if text_only:
            self.folder = tiny.export_text_model(root / "text", self.folder)
        edit_base(self.folder)
        self.base = Checkpoint(self.folder, read_spec(self.folder))
        self.store = AdapterStore(str(root / "store"))
        self.adapter = cache(
            lambda name, seed=0: tiny.VARIANTS[name](self.new_folder(), self.folder, seed)
        )
        self.peft = cache(lambda folder, *ids: tiny.reference_logprobs(self.folder, folder, ids))
        self._numbers = count()

    @cached_property
    def variants(self):
        return [name for name, variant in tiny.VARIANTS.items() if variant.fits(self.folder)]

    def new_folder(self):
        return self.root / f"adapter-{next(self._numbers)}"

    def make(self, **lora_config):
        return tiny.make_adapter(self.new_folder(), self.folder, **lora_config)

    def edited(self, original="plain", *, tensors=None, rename=None, files=None, **settings):
        """Copy a variant or folder. In `tensors`, `files` and `settings`, `DROP` removes a key."""
        folder = self.new_folder()
        shutil.copytree(self.adapter(original) if isinstance(original, str) else original, folder)
        if settings:
            update_json(folder / CONFIG, **settings)
        if tensors or rename:
            saved = self.tensors(folder) | (tensors or {})
            saved = {
                (rename or str)(k): v.contiguous().clone()
                for k, v in saved.items()
                if v is not DROP
            }
            save_file(saved, folder / WEIGHTS)
        for name, content in (files or {}).items():
            if content is DROP:
                (folder / name).unlink()
            else:
                data = json.dumps(content) if isinstance(content, dict) else content
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return folder

    def tensors(self, original="plain"):
        folder = self.adapter(original) if isinstance(original, str) else original
        return {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}

    def add(self, folder):
        return self.store.add(folder, self.base, self.folder)

    def read(self, folder, **options):
        return read_adapter(folder, self.base, self.folder, **options)

    def logprobs(self, info):
        """What the canonical form's formulas give for `prompt`."""
        adapter = self.store.load(info, self.base)
        return canonical_logprobs(self.folder, self.base, adapter, prompt(info.vocab_size))

    def peft_sum(self, scales, token_ids):
        """PEFT with several adapters active at once. `scales` is by folder."""
        first, *others = scales
        model = tiny.reference_model(self.folder, first)
        with warnings.catch_warnings(action="ignore"):
            for folder in others:
                model.load_adapter(folder, folder.name)
        by_name = {"default": scales[first]} | {folder.name: scales[folder] for folder in others}
        model.base_model.set_adapter(list(by_name))
        for module in model.modules():
            for name, scale in by_name.items() if hasattr(module, "set_scale") else ():
                module.set_scale(name, scale)
        return tiny.logprobs_of(model.eval(), token_ids)

    def assert_matches_peft(self, folder, reference=None):
        info = self.add(folder)
        expected = self.peft(reference or folder, *prompt(info.vocab_size))
        assert (self.logprobs(info) - expected).abs().max() < 1e-4

    def assert_refuses(self, folder, reason):
        with pytest.raises(AdapterError, match=reason):
            self.add(folder)
