"""A base model's tensors, mapped into memory and looked up by site."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_kernels.quantized import QuantizedWeight, Weight
from lora_serve.checkpoint.files import ADAPTER_CONFIG, CONFIG, unreadable, weight_names
from lora_serve.checkpoint.key_map import ExpertStack
from lora_serve.checkpoint.quantization.config import WHAT_WORKS
from lora_serve.checkpoint.quantization.linears import QuantizedLinears, split_key
from lora_serve.checkpoint.spec import ModelSpec, Module, Role, Site
from lora_serve.errors import ConfigError

logger = logging.getLogger(__name__)

ALL_ROWS = slice(None)
# Buffers that old checkpoints saved, and that every implementation recomputes.
_RECOMPUTED = re.compile(r".*\.(rotary_emb\.\w+|attn\.bias|attn\.masked_bias)")
_UNDECLARED = (
    f"so it is quantised in a way that no quantization_config in {CONFIG} describes; {WHAT_WORKS}"
)
# Where AutoGPTQ and AutoAWQ first kept their settings. transformers reads neither file.
_QUANTIZERS_FILES = ("quantize_config.json", "quant_config.json")


class Weights(Protocol):
    """A base model's unsharded weights, shaped as `SiteSpec` says. Nobody may write to them.

    This is the seam for weight formats. The model takes `stored` and hands it to its backend.
    Adapters take `dense`, and so never see a format.
    """

    spec: ModelSpec

    def stored(self, site: Site) -> Weight:
        """Return the weight, dense or quantised as it will be served."""

    def dense(self, site: Site, rows: slice = ALL_ROWS) -> Tensor:
        """Return some rows of the weight as floating-point numbers."""

    def bias(self, site: Site) -> Tensor | None:
        """Return the site's bias, if it has one."""

    def constant(self, site: Site) -> Tensor:
        """Return one of `ModelSpec.constants`."""


class Checkpoint:
    """`Weights` from safetensors files. Only the bytes that a caller reads are ever loaded.

    A quantised module is converted whenever it is asked for, so the model is never held twice.
    """

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.spec = spec
        self._folder = folder
        self._tensors: dict[str, Tensor] = {}
        self._foreign_keys: list[str] = []
        self._normalise_prefixes(_map_tensors(folder))
        if spec.has_experts:
            self._normalise_routers()
        self._quantized = QuantizedLinears(spec, self._tensors)
        if spec.has_experts:
            self._unstack_experts()
        if spec.tie_word_embeddings:
            self._tie_head()
        self._check_against_spec()
        if (folder / ADAPTER_CONFIG).exists():
            logger.warning(
                "%s also holds an adapter, which the base model is served without", folder
            )

    def stored(self, site: Site) -> Weight:
        if site in self._quantized:
            return self._read_quantized(site, ALL_ROWS)
        return self._site_tensor(site, "weight")

    def dense(self, site: Site, rows: slice = ALL_ROWS) -> Tensor:
        if site in self._quantized:
            return self._read_quantized(site, rows).dequantize()
        return self._site_tensor(site, "weight")[rows]

    def bias(self, site: Site) -> Tensor | None:
        return self._site_tensor(site, "bias") if self.spec.sites[site].has_bias else None

    def constant(self, site: Site) -> Tensor:
        return self._tensors[self.spec.key_map.path(site)]

    def as_saved(self, site: Site) -> list[Tensor]:
        """Return the tensors that hold a site's weight, with no conversion that could change."""
        return self._quantized.saved_tensors.get(site) or [self._site_tensor(site, "weight")]

    def _read_quantized(self, site: Site, rows: slice) -> QuantizedWeight:
        module = self._quantized.module(site)
        outputs = share_of(module, site, torch.arange(module.out_features))
        return self._quantized.read(site, outputs[rows])

    def _site_tensor(self, site: Site, name: str) -> Tensor:
        """Return the site's share of its module's `weight` or `bias`."""
        path = self.spec.key_map.path(site)
        module = self.spec.modules[path]
        tensor = self._tensors[f"{path}.{name}"]
        if module.is_transposed:
            tensor = tensor.t()
        return share_of(module, site, tensor)

    def _weight_key(self, site: Site) -> str:
        return f"{self.spec.key_map.path(site)}.weight"

    def _normalise_prefixes(self, saved: dict[str, Tensor]) -> None:
        """File each tensor under its key in the spec. One that was saved under that key wins."""
        for saved_key, tensor in saved.items():
            key = self.spec.key_map.normalise_prefix(saved_key)
            if key is None:
                self._foreign_keys.append(saved_key)
            elif key == saved_key or key not in saved:
                self._tensors[key] = tensor

    def _tie_head(self) -> None:
        """Make the head and the embedding one tensor, unless both were saved and they differ.

        As in transformers, two different weights outrank a config that calls them one.
        """
        keys = [self._weight_key(Site(role)) for role in (Role.EMBEDDING, Role.HEAD)]
        saved = [self._tensors[key] for key in keys if key in self._tensors]
        if Site(Role.HEAD) in self._quantized or (len(saved) == 2 and not torch.equal(*saved)):
            self.spec = replace(self.spec, has_separate_head=True)
        elif saved:
            self._tensors.update(dict.fromkeys(keys, saved[0]))

    def _normalise_routers(self) -> None:
        """File the routers of transformers 5's stacked layout under their paths in the spec."""
        for key in list(self._tensors):
            path, name = split_key(key)
            router = self.spec.key_map.normalise_router(path)
            if router != path and router in self.spec.modules:
                self._tensors[f"{router}.{name}"] = self._tensors.pop(key)

    def _unstack_experts(self) -> None:
        """Turn transformers 5's stacked layout into one tensor for each site of each expert."""
        for key in list(self._tensors):
            stack = self.spec.key_map.stack_at(key)
            if stack and Site(Role.ROUTER, stack.layer) in self.spec.sites:
                self._unstack(key, stack)

    def _unstack(self, key: str, stack: ExpertStack) -> None:
        stacked = self._tensors.pop(key)
        module = stack.module(self.spec)
        num_experts = stack.num_experts(self.spec)
        _check_tensor(key, stacked, (num_experts, module.out_features, module.in_features))
        for site in module.sites:
            weights = share_of(module, site, stacked.transpose(0, 1)).unbind(1)
            for expert, weight in enumerate(weights):
                self._tensors[self._weight_key(site._replace(expert=expert))] = weight

    def _check_against_spec(self) -> None:
        """Refuse a tensor that is missing, has the wrong shape, or has no place in the model."""
        key_map = self.spec.key_map
        shapes = {key_map.path(site): shape for site, shape in self.spec.constants.items()}
        for path, module in self.spec.modules.items():
            if not all(site in self._quantized for site in module.sites):
                shapes[f"{path}.weight"] = _saved_shape(module)
            if module.has_bias:
                shapes[f"{path}.bias"] = (module.out_features,)
        for key, shape in shapes.items():
            if key not in self._tensors:
                raise ConfigError(f"the checkpoint lacks {key}; {self._advice_on_missing(key)}")
            _check_tensor(key, self._tensors[key], shape)
        for key in sorted(self._tensors.keys() - shapes.keys()):
            path, _ = split_key(key)
            if path not in self.spec.unused_modules and not _RECOMPUTED.fullmatch(key):
                raise ConfigError(
                    f"the checkpoint holds {key}, which the {self.spec.family} model of its "
                    f"{CONFIG} lacks; correct the config, or drop the tensor by loading and "
                    "saving the model with transformers"
                )

    def _advice_on_missing(self, key: str) -> str:
        for saved_key in (*self._foreign_keys, *self._tensors):
            if ".lora_" in saved_key:
                return (
                    "it was saved with LoRA layers in it, so call merge_and_unload() before saving"
                )
            if saved_key.endswith(f".{key}"):
                return f"it has {saved_key}, so save the model without its wrapper"
            if saved_key in (f"{key}_packed", key.removesuffix("weight") + "qweight"):
                return f"it has {saved_key}, {self._advice_on_undeclared()}"
        if key == self._weight_key(Site(Role.HEAD)):
            return f"if the head is the embedding, set tie_word_embeddings in {CONFIG}"
        return f"are {CONFIG} and the weights from one model?"

    def _advice_on_undeclared(self) -> str:
        for name in _QUANTIZERS_FILES:
            if (self._folder / name).exists():
                return (
                    f"and {name} is not read; copy its settings into {CONFIG} as "
                    'quantization_config, with "quant_method": "gptq" or "awq"'
                )
        return _UNDECLARED


def share_of(module: Module, site: Site, outputs: Tensor) -> Tensor:
    """Return the site's rows of a tensor that has a row for each of its module's outputs."""
    if len(module.sites) == 1 or module.is_repeated:
        return outputs
    num_heads = module.num_interleaved_heads
    head_widths = [width // num_heads for width in module.widths]
    shares = outputs.unflatten(0, (num_heads, -1)).split(head_widths, dim=1)
    return shares[module.sites.index(site)].flatten(0, 1)


def _map_tensors(folder: Path) -> dict[str, Tensor]:
    """Map every tensor of the model's weight files into memory, by its saved key."""
    tensors: dict[str, Tensor] = {}
    for name in weight_names(folder):
        try:
            with safe_open(folder / name, framework="pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, SafetensorError) as error:
            raise unreadable(folder / name, error) from error
    return tensors


def _saved_shape(module: Module) -> tuple[int, ...]:
    role = module.site.role
    if role.is_norm:
        return (module.out_features,)
    if role.is_lookup or module.is_transposed:
        return (module.in_features, module.out_features)
    return (module.out_features, module.in_features)


def _check_tensor(key: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise ConfigError(f"{key} is {tensor.dtype}, {_UNDECLARED}")
    if tensor.shape != shape:
        raise ConfigError(
            f"{key} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
        )
