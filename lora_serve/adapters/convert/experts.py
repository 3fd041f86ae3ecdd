"""LoRA on a mixture of experts, where transformers 5 stacks a layer's experts into two parameters.

For E experts and rank r, A is [E * r, inputs] in blocks of r rows and B is [outputs, r * E], interleaved.
"""

import re
from collections.abc import Iterator

from lora_serve.adapters.canonical import Factors, Update
from lora_serve.adapters.peft.keys import ModuleTensors, Part
from lora_serve.adapters.storage.stored_adapter import allow_only, take
from lora_serve.adapters.storage.tensors import Raw
from lora_serve.checkpoint.spec import ModelSpec, MoESpec, Role, Site
from lora_serve.errors import AdapterError

_SAVED_STACK = re.compile(r"(model\.layers\.\d+\.mlp\.experts)(\.base_layer)?")
_STACK = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up_proj|down_proj)")
_ROUTER = re.compile(r"(model\.layers\.\d+)\.mlp\.gate")
_FIRST_UNTRANSPOSED_PEFT = (0, 19, 1)


def name_stacks(
    modules: dict[str, ModuleTensors], spec: ModelSpec, peft_version: str
) -> dict[str, ModuleTensors]:
    """Put each stack under its parameter's name, which its keys lack, and in the current layout."""
    named = {}
    for path, parts in modules.items():
        if spec.moe and (found := _SAVED_STACK.fullmatch(path)):
            parameter, parts = _identify(path, parts, spec.hidden_size, spec.moe, peft_version)
            path = f"{found[1]}.{parameter}"
        if path in named:
            raise AdapterError(f"{path} is saved twice")
        named[path] = parts
    return named


def has_old_layout(modules: dict[str, ModuleTensors], spec: ModelSpec, peft_version: str) -> bool:
    """Whether `name_stacks` has to transpose any stack."""
    named = name_stacks(modules, spec, peft_version)
    return any(
        new is not saved for new, saved in zip(named.values(), modules.values(), strict=True)
    )


def is_stack(path: str) -> bool:
    return _STACK.fullmatch(path) is not None


def path_in_spec(path: str, spec: ModelSpec) -> str:
    """transformers 5 renamed Mixtral's router."""
    if path not in spec.modules and (found := _ROUTER.fullmatch(path)):
        return renamed if (renamed := f"{found[1]}.block_sparse_moe.gate") in spec.modules else path
    return path


def split_stack(
    path: str, parts: ModuleTensors, scale: float, spec: ModelSpec
) -> Iterator[tuple[Site, Update]]:
    found = _STACK.fullmatch(path)
    router = path_in_spec(path.rpartition(".experts.")[0] + ".gate", spec)
    if not found or not spec.moe or router not in spec.modules:
        raise AdapterError(f"{path} is not in the base model")
    layer, parameter, count = int(found[1]), found[2], spec.moe.num_experts
    inputs, outputs = _shapes(spec.hidden_size, spec.moe)[parameter]
    roles = (Role.DOWN,) if parameter == "down_proj" else (Role.GATE, Role.UP)
    allow_only(path, parts, frozenset((Part.A, Part.B)))
    rank = parts[Part.A].shape[0] // count
    a = take(path, parts, Part.A, count * rank, inputs).view(count, rank, inputs).unbind()
    b = take(path, parts, Part.B, outputs, rank * count).view(outputs, rank, count).permute(2, 0, 1)
    for role, role_b in zip(roles, b.contiguous().chunk(len(roles), dim=1), strict=True):
        for expert, expert_b in enumerate(role_b):
            yield Site(role, layer, expert), Update(Factors(a[expert], expert_b, scale))


def _shapes(hidden: int, experts: MoESpec) -> dict[str, tuple[int, int]]:
    return {
        "gate_up_proj": (hidden, 2 * experts.intermediate_size),
        "down_proj": (experts.intermediate_size, hidden),
    }


def _identify(
    path: str, parts: ModuleTensors, hidden: int, experts: MoESpec, version: str
) -> tuple[str, ModuleTensors]:
    a, b = parts.get(Part.A), parts.get(Part.B)
    if a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]:
        saved = a.shape[1], b.shape[0]
        for parameter, shape in _shapes(hidden, experts).items():
            if saved in (shape, shape[::-1]) and a.shape[0] % experts.num_experts == 0:
                transposed = _is_old(path, version) if shape == shape[::-1] else saved != shape
                return parameter, parts | _transpose(
                    a, b, experts.num_experts
                ) if transposed else parts
    shapes = ", ".join(f"{part} {list(raw.shape)}" for part, raw in parts.items())
    raise AdapterError(f"{path} ({shapes}) does not fit this base model's experts")


def _is_old(path: str, version: str) -> bool:
    """A square parameter has the same shapes in both layouts. A pre-release of the boundary may be either."""
    if found := re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)", version):
        release = int(found[1]), int(found[2]), int(found[3])
        if release != _FIRST_UNTRANSPOSED_PEFT or not found[4]:
            return release < _FIRST_UNTRANSPOSED_PEFT
    raise AdapterError(
        f"{path} may be in either of PEFT's layouts; set peft_version to the one that saved it"
    )


def _transpose(a: Raw, b: Raw, count: int) -> ModuleTensors:
    """The old update of an expert was (B A)ᵀ, so its factors swap places."""
    new_a = b.tensor().unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1)
    new_b = a.tensor().unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1)
    return {Part.A: Raw.of(new_a), Part.B: Raw.of(new_b)}
