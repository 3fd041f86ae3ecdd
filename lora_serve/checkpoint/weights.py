"""A base model's tensors, mapped into memory and looked up by site."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_serve.checkpoint.files import ADAPTER_CONFIG, CONFIG, unreadable, weight_names
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.errors import ConfigError

logger = logging.getLogger(__name__)

# Buffers that old checkpoints saved, and that every implementation recomputes.
_RECOMPUTED = re.compile(r".*\.(rotary_emb\.\w+|attn\.bias|attn\.masked_bias)")
_HEAD = "lm_head.weight"


class Weights(Protocol):
    """Whole, unsharded tensors in their stored dtype. Callers must not write to them."""

    spec: ModelSpec

    def weight(self, site: Site) -> Tensor:
        """[outputs, inputs] for a linear, [inputs, outputs] for a lookup table, [outputs] for a norm."""

    def bias(self, site: Site) -> Tensor | None: ...


class Checkpoint:
    """`Weights` from safetensors files. Only the pages that a caller reads are ever loaded."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.spec = spec
        self._paths = {site: path for path, module in spec.modules.items() for site in module.sites}
        self._embedding = f"{self._paths[Site(Role.EMBEDDING)]}.weight"
        self._tensors: dict[str, Tensor] = {}
        self._unused: list[str] = []
        self._use_module_paths(_map_tensors(folder))
        if spec.moe:
            self._split_fused_experts()
        if spec.tie_word_embeddings:
            self._tie_head()
        self._check_against_spec()
        if (folder / ADAPTER_CONFIG).exists():
            logger.warning(
                "%s also holds an adapter, which the base model is served without", folder
            )

    def weight(self, site: Site) -> Tensor:
        return self._part(site, "weight")

    def bias(self, site: Site) -> Tensor | None:
        return self._part(site, "bias") if self.spec.modules[self._paths[site]].has_bias else None

    def _part(self, site: Site, kind: str) -> Tensor:
        path = self._paths[site]
        module, tensor = self.spec.modules[path], self._tensors[f"{path}.{kind}"]
        if module.transposed:
            tensor = tensor.t()
        return tensor.chunk(len(module.sites))[module.sites.index(site)]

    def _use_module_paths(self, saved: dict[str, Tensor]) -> None:
        """Give each tensor its name in the spec. As in transformers, a prefix may be absent or doubled."""
        trunk = self._embedding.partition(".")[0]
        children = {path.split(".")[1] for path in self.spec.modules if "." in path}
        for key, tensor in saved.items():
            bare = key.removeprefix(f"{trunk}.").removeprefix(f"{trunk}.")
            child = bare.partition(".")[0]
            if child not in children and child != "lm_head":
                self._unused.append(key)  # as a value head is: it lies beside the model, not in it
                continue
            name = f"{trunk}.{bare}" if child in children else bare
            if name == key or name not in saved:
                self._tensors[name] = tensor

    def _tie_head(self) -> None:
        """As in transformers, two different tables outrank a config that calls them one."""
        tables = [self._tensors[key] for key in (self._embedding, _HEAD) if key in self._tensors]
        if len(tables) == 2 and not torch.equal(*tables):
            self.spec = replace(self.spec, has_separate_head=True)
        elif tables:
            self._tensors[self._embedding] = self._tensors[_HEAD] = tables[0]

    def _split_fused_experts(self) -> None:
        """transformers 5 can save a layer's experts as two stacked tensors."""
        for key in list(self._tensors):
            found = re.fullmatch(
                r"model\.layers\.(\d+)\.mlp\.(gate\.weight|experts\.\w+_proj)", key
            )
            if not found or Site(Role.ROUTER, layer := int(found[1])) not in self._paths:
                continue
            tensor = self._tensors.pop(key)
            if found[2] == "gate.weight":
                self._tensors[f"{self._paths[Site(Role.ROUTER, layer)]}.weight"] = tensor
                continue
            roles = (Role.GATE, Role.UP) if found[2] == "experts.gate_up_proj" else (Role.DOWN,)
            for expert, stacked in enumerate(tensor):
                for role, part in zip(roles, stacked.chunk(len(roles)), strict=True):
                    self._tensors[f"{self._paths.get(Site(role, layer, expert), key)}.weight"] = (
                        part
                    )

    def _check_against_spec(self) -> None:
        expected: dict[str, tuple[int, ...]] = {}
        for path, module in self.spec.modules.items():
            role = module.sites[0].role
            shape = (
                (module.out_features,)
                if role.is_norm
                else (module.out_features, module.in_features)
            )
            expected[f"{path}.weight"] = (
                shape[::-1] if role.is_lookup or module.transposed else shape
            )
            if module.has_bias:
                expected[f"{path}.bias"] = (module.out_features,)
        for key, needed in expected.items():
            if (tensor := self._tensors.get(key)) is None:
                raise ConfigError(f"the checkpoint lacks {key}{self._why_lacking(key)}")
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise ConfigError(
                    f"quantised checkpoints are not supported: {key} is {tensor.dtype}"
                )
            if tensor.shape != needed:
                raise ConfigError(
                    f"{key} has shape {list(tensor.shape)}, but the config needs {list(needed)}"
                )
        for key in sorted(self._tensors.keys() - expected.keys()):
            if not _RECOMPUTED.fullmatch(key):
                raise ConfigError(
                    f"the checkpoint holds {key}, which the {self.spec.family} model of its {CONFIG} lacks; "
                    "correct the config, or drop the tensor by loading and saving the model with transformers"
                )

    def _why_lacking(self, key: str) -> str:
        for saved in (*self._unused, *self._tensors):
            if ".lora_" in saved:
                return "; it was saved with LoRA layers in it, so call merge_and_unload() before saving"
            if saved.endswith(f".{key}"):
                return f"; it has {saved}, so save the model without its wrapper"
        if key == _HEAD:
            return f"; if the head is the embedding, set tie_word_embeddings in {CONFIG}"
        return f"; are {CONFIG} and the weights from one model?"


def _map_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in weight_names(folder):
        try:
            with safe_open(folder / name, framework="pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, SafetensorError) as error:
            raise unreadable(folder / name, error) from error
    return tensors
