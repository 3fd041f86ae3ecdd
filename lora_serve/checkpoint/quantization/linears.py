"""Finds the quantised linears among a checkpoint's tensors, and gives each its reader."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization import awq, bnb, compressed, fp8, gptq
from lora_serve.checkpoint.quantization.config import Method, QuantizationSpec, unsupported
from lora_serve.checkpoint.quantization.saved_linear import Reader, SavedLinear
from lora_serve.checkpoint.spec import ModelSpec, Module, Role, Site
from lora_serve.errors import ConfigError

_FIND_READER: dict[Method, Callable[[SavedLinear], Reader | None]] = {
    "bitsandbytes": bnb.find_reader,
    "compressed-tensors": compressed.find_reader,
    "fp8": fp8.find_reader,
    "awq": awq.find_reader,
    "gptq": gptq.find_reader,
}
# Their writers turn a transposed linear into an ordinary one.
_METHODS_FOR_TRANSPOSED = ("bitsandbytes", "awq", "gptq")
_MLP_HALVES = ("gate_proj", "up_proj")
_KEY = re.compile(r"(?P<path>.*?)\.(?P<name>weight\..+|[^.]+)")


def split_key(key: str) -> tuple[str, str]:
    """Return a tensor's module and its name there, which may have dots: `weight.absmax`."""
    match = _KEY.fullmatch(key)
    return (match["path"], match["name"]) if match else ("", key)


class QuantizedLinears:
    """The quantised modules of a checkpoint. It converts rows when asked, and keeps none."""

    def __init__(self, spec: ModelSpec, tensors: dict[str, Tensor]) -> None:
        """Take their tensors out of `tensors`, all but the biases that the model has."""
        self._spec = spec
        self._readers: dict[Site, tuple[Module, Reader]] = {}
        self.saved_tensors: dict[Site, list[Tensor]] = {}
        """What each site is read from, in the order of the tensors' names."""
        if spec.quantization is None:
            return
        by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            path, name = split_key(key)
            by_module[path][name] = tensor
        for path, module_tensors in by_module.items():
            used_names = self._add_stacks(path, module_tensors, spec.quantization)
            if module := spec.modules.get(path) or _half_of_fused_mlp(path, spec):
                used_names = self._add(path, module, module_tensors, spec.quantization)
            for name in used_names:
                tensors.pop(f"{path}.{name}", None)

    def __contains__(self, site: Site) -> bool:
        return site in self._readers

    def module(self, site: Site) -> Module:
        """Return the module that a site was saved in. For an expert that may be a stack's."""
        module, _ = self._readers[site]
        return module

    def read(self, site: Site, outputs: Tensor) -> QuantizedWeight:
        """Convert some outputs of a site's module, given by their indices in ascending order."""
        _, reader = self._readers[site]
        first = int(outputs[0])
        span = reader.read(slice(first, int(outputs[-1]) + 1))
        return span if span.shape[0] == len(outputs) else span.rows(outputs - first)

    def _add(
        self, path: str, module: Module, tensors: dict[str, Tensor], quantization: QuantizationSpec
    ) -> set[str]:
        """Give a module a reader if it is quantised. Return the names of the tensors used."""
        role = module.site.role
        if role.is_norm:
            return set()
        if role.is_lookup or module.in_features % 2 or not _can_read(module, quantization):
            if tensors.keys() - {"weight", "bias"}:
                raise unsupported(f"{path} in {quantization.method}")
            return set()
        saved = SavedLinear(path, tensors, module.out_features, module.in_features, quantization)
        reader = _FIND_READER[quantization.method](saved)
        if reader is None:
            return set()
        self._readers |= dict.fromkeys(module.sites, (module, reader))
        used = [tensors[name] for name in sorted(saved.used_names & tensors.keys())]
        self.saved_tensors |= dict.fromkeys(module.sites, used)
        # AutoGPTQ gives every linear a bias, of zeros where the model has none.
        if not module.has_bias and "bias" in saved and not tensors["bias"].any():
            saved.skip("bias")
        return saved.used_names

    def _add_stacks(
        self, path: str, tensors: dict[str, Tensor], quantization: QuantizationSpec
    ) -> set[str]:
        """Do as `_add` for each expert of FP8 stacks: `down_proj` and `down_proj_scale_inv`."""
        used_names = set()
        for name, stack in self._spec.key_map.stacks_in(path).items():
            scale_name = f"{name}_scale_inv"
            has_experts = Site(Role.ROUTER, stack.layer) in self._spec.sites
            if not has_experts or not tensors.keys() >= {name, scale_name}:
                continue
            num_experts = stack.num_experts(self._spec)
            if {tensors[name].shape[:1], tensors[scale_name].shape[:1]} != {(num_experts,)}:
                raise ConfigError(f"{path}.{name} lacks the config's {num_experts} experts")
            for expert in range(num_experts):
                own = {"weight": tensors[name][expert]}
                own["weight_scale_inv"] = tensors[scale_name][expert]
                module = stack.module(self._spec, expert)
                if not self._add(f"{path}.{name}[{expert}]", module, own, quantization):
                    raise unsupported(f"{path}.{scale_name} in {quantization.method}")
            used_names |= {name, scale_name, f"{name}_activation_scale"}
        return used_names


def _half_of_fused_mlp(path: str, spec: ModelSpec) -> Module | None:
    """Describe a `gate_proj` or an `up_proj` that gptqmodel has cut out of a `gate_up_proj`."""
    parent, _, name = path.rpartition(".")
    fused = spec.modules.get(f"{parent}.gate_up_proj")
    if fused is None or name not in _MLP_HALVES:
        return None
    half = _MLP_HALVES.index(name)
    return replace(fused, sites=(fused.sites[half],), widths=(fused.widths[half],))


def _can_read(module: Module, quantization: QuantizationSpec) -> bool:
    return not module.is_transposed or quantization.method in _METHODS_FOR_TRANSPOSED
