"""A base model's tensors, mapped into memory and looked up by site."""

import json
import re
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.errors import ConfigError

# Buffers that old checkpoints saved, and that every implementation recomputes.
_RECOMPUTED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")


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
        self._tensors = _map_tensors(folder)
        self._use_module_paths()
        self._check_against_spec()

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

    def _use_module_paths(self) -> None:
        """Give each tensor the name that the spec has for it."""
        tensors, embedding = self._tensors, self._paths[Site(Role.EMBEDDING)]
        trunk, _, bare_embedding = embedding.partition(".")
        if f"{bare_embedding}.weight" in tensors:  # saved from the trunk alone, as GPT-2 was
            for key in [key for key in tensors if not key.startswith("lm_head.")]:
                tensors[f"{trunk}.{key}"] = tensors.pop(key)
        if self.spec.experts:
            self._split_fused_experts()
        pair = f"{embedding}.weight", "lm_head.weight"
        if self.spec.tied_head and (saved := [key for key in pair if key in tensors]):
            for key in pair:
                tensors.setdefault(key, tensors[saved[0]])

    def _split_fused_experts(self) -> None:
        """transformers 5 can save a layer's experts as two stacked tensors."""
        for key in list(self._tensors):
            found = re.fullmatch(r"model\.layers\.(\d+)\.mlp\.(gate\.weight|experts\.\w+_proj)", key)
            if not found or Site(Role.ROUTER, layer := int(found[1])) not in self._paths:
                continue
            tensor = self._tensors.pop(key)
            if found[2] == "gate.weight":
                self._tensors[f"{self._paths[Site(Role.ROUTER, layer)]}.weight"] = tensor
                continue
            roles = (Role.GATE, Role.UP) if found[2] == "experts.gate_up_proj" else (Role.DOWN,)
            for expert, stacked in enumerate(tensor):
                for role, part in zip(roles, stacked.chunk(len(roles)), strict=True):
                    self._tensors[f"{self._paths.get(Site(role, layer, expert), key)}.weight"] = part

    def _check_against_spec(self) -> None:
        expected: dict[str, tuple[int, ...]] = {}
        for path, module in self.spec.modules.items():
            role = module.sites[0].role
            shape = (module.outputs,) if role.is_norm else (module.outputs, module.inputs)
            expected[f"{path}.weight"] = shape[::-1] if role.is_lookup or module.transposed else shape
            if module.has_bias:
                expected[f"{path}.bias"] = (module.outputs,)
        for key, needed in expected.items():
            if (tensor := self._tensors.get(key)) is None:
                raise ConfigError(f"the checkpoint lacks {key}")
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise ConfigError(f"quantised checkpoints are not supported: {key} is {tensor.dtype}")
            if tensor.shape != needed:
                raise ConfigError(
                    f"{key} has shape {list(tensor.shape)}, but the config needs {list(needed)}"
                )
        for key in self._tensors.keys() - expected.keys():
            if not _RECOMPUTED.fullmatch(key):
                raise ConfigError(f"the checkpoint holds {key}, which a {self.spec.family} model lacks")


def _map_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    path = folder / "model.safetensors.index.json"
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values()) if path.exists() else None
        for name in sorted(names or ["model.safetensors"]):
            with safe_open(path := folder / name, framework="pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise ConfigError(f"{path} is missing; the weights must be in safetensors files") from None
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    return tensors
