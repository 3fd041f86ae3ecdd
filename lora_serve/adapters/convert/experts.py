"""LoRA on a mixture of experts, where transformers 5 stacks a layer's experts into two parameters.

PEFT adapts a whole stack with one pair of factors. For E experts and rank r, A is
[E * r, in_features], in blocks of r rows, and B is [out_features, r * E], interleaved.
"""

from collections.abc import Iterator

from packaging.version import Version

from lora_serve.adapters.canonical import Factors, Update
from lora_serve.adapters.convert.saved_module import SavedModule
from lora_serve.adapters.peft.keys import FACTORS, ModuleTensors, TensorKind
from lora_serve.adapters.storage.tensors import RawTensor
from lora_serve.checkpoint.key_map import ExpertStack
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.checkpoint.weights import share_of
from lora_serve.errors import AdapterError

_FIRST_UNTRANSPOSED_PEFT = Version("0.19.1")


def name_stacks(
    modules: dict[str, ModuleTensors], spec: ModelSpec, peft_version: str
) -> dict[str, ModuleTensors]:
    """Put each stack under its parameter's name, which its keys lack, and in the current layout."""
    named = {}
    for path, tensors in modules.items():
        # To adapt two parameters of one module, PEFT wraps it twice.
        owner = path.removesuffix(".base_layer")
        if stacks := spec.key_map.stacks_in(owner):
            name, tensors = _identify(path, tensors, stacks, spec, peft_version)
            path = f"{owner}.{name}"
        if path in named:
            raise AdapterError(f"{path} is saved twice")
        named[path] = tensors
    return named


def has_old_layout(modules: dict[str, ModuleTensors], spec: ModelSpec, peft_version: str) -> bool:
    """Tell whether `name_stacks` has to transpose any stack."""
    named = name_stacks(modules, spec, peft_version)
    return any(
        new is not saved for new, saved in zip(named.values(), modules.values(), strict=True)
    )


def split_stack(
    saved: SavedModule, stack: ExpertStack, spec: ModelSpec
) -> Iterator[tuple[Site, Update]]:
    """Cut a stack's factors into an update for each site of each expert."""
    num_experts = count_experts(saved.path, stack, spec)
    module = stack.module(spec)
    saved.allow_only(FACTORS)
    rank = saved.tensors[TensorKind.A].shape[0] // num_experts
    a = saved.tensor(TensorKind.A, num_experts * rank, module.in_features)
    b = saved.tensor(TensorKind.B, module.out_features, rank * num_experts)
    a_by_expert = a.view(num_experts, rank, module.in_features).unbind()
    b_by_expert = b.view(module.out_features, rank, num_experts).permute(2, 0, 1).contiguous()
    for site in module.sites:
        site_b_by_expert = share_of(module, site, b_by_expert.transpose(0, 1)).unbind(1)
        for expert in range(num_experts):
            factors = Factors(a_by_expert[expert], site_b_by_expert[expert], saved.scale)
            yield site._replace(expert=expert), Update(factors)


def count_experts(path: str, stack: ExpertStack, spec: ModelSpec) -> int:
    """Return the number of experts in the stack at `path`, or refuse it if its layer has none."""
    if Site(Role.ROUTER, stack.layer) not in spec.sites:
        raise AdapterError(f"{path} is not in the base model")
    return stack.num_experts(spec)


def _identify(
    path: str,
    tensors: ModuleTensors,
    stacks: dict[str, ExpertStack],
    spec: ModelSpec,
    peft_version: str,
) -> tuple[str, ModuleTensors]:
    """Tell by shape which of `stacks` the factors adapt. Return its name, and the factors."""
    a = tensors.get(TensorKind.A)
    b = tensors.get(TensorKind.B)
    if a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]:
        saved_shape = (a.shape[1], b.shape[0])
        for name, stack in stacks.items():
            num_experts = count_experts(path, stack, spec)
            module = stack.module(spec)
            fits = saved_shape == (module.in_features, module.out_features)
            fits_transposed = saved_shape == (module.out_features, module.in_features)
            if a.shape[0] % num_experts or not (fits or fits_transposed):
                continue
            # A square parameter has the same shapes in both layouts.
            if not fits or (fits_transposed and _saves_transposed(path, peft_version)):
                return name, tensors | _transpose(a, b, num_experts)
            return name, tensors
    shapes = ", ".join(f"{kind} {list(raw.shape)}" for kind, raw in tensors.items())
    raise AdapterError(f"{path} ({shapes}) does not fit this base model's experts")


def _saves_transposed(path: str, peft_version: str) -> bool:
    """Tell whether this version of PEFT saved stacks in the old layout."""
    unknown = AdapterError(
        f"{path} may be in either of PEFT's layouts; set peft_version to the one that saved it"
    )
    try:
        # PEFT appends "@" and a commit to the version of a development build.
        version = Version(peft_version.partition("@")[0])
    except ValueError:
        raise unknown from None
    if version.is_prerelease and version.release == _FIRST_UNTRANSPOSED_PEFT.release:
        raise unknown
    return version < _FIRST_UNTRANSPOSED_PEFT


def _transpose(a: RawTensor, b: RawTensor, num_experts: int) -> ModuleTensors:
    """Convert from the old layout. An expert's update was (B A)ᵀ there, so its factors swap."""
    new_a = b.tensor().unflatten(1, (-1, num_experts)).permute(2, 1, 0).flatten(0, 1)
    new_b = a.tensor().unflatten(0, (num_experts, -1)).permute(2, 1, 0).flatten(1)
    return {TensorKind.A: RawTensor.of(new_a), TensorKind.B: RawTensor.of(new_b)}
