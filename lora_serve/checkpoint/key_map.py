"""How a family names its modules. Checkpoints and adapters are both read through this one map."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lora_serve.checkpoint.spec import ModelSpec, Module, Role, Site

# What a vision wrapper puts before its decoder's modules, in files old and new. Longest first.
_WRAPPER_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")
# The wrapper's other children. Text never passes through them.
_TOWERS = frozenset(
    (
        "visual",
        "vision_tower",
        "vision_embedder",
        "embed_vision",
        "multi_modal_projector",
        "audio_tower",
        "embed_audio",
    )
)
_OUTER_ROLES = (
    Role.EMBEDDING,
    Role.POSITIONS,
    Role.FINAL_NORM,
    Role.PER_LAYER_EMBEDDING,
    Role.PER_LAYER_INPUT,
    Role.PER_LAYER_INPUT_NORM,
)


@dataclass(frozen=True, slots=True)
class ExpertKeys:
    """The names in a layer's mixture of experts, which can be saved in two layouts.

    The original layout has a module for each projection of each expert. transformers 5 holds a
    layer's experts in a few *stacks*: parameters whose first axis is the expert.
    """

    block: str
    """The path, within a layer, of the block that holds the router and the experts, if any does."""
    names: Mapping[Role, str] = field(
        default_factory=lambda: {Role.GATE: "gate_proj", Role.UP: "up_proj", Role.DOWN: "down_proj"}
    )
    """The names of one expert's projections."""
    router: str = "gate"
    stacked_block: str = "mlp"
    """What `block` is called in the stacked layout."""
    stacks: Mapping[str, tuple[Role, ...]] = field(
        default_factory=lambda: {"gate_up_proj": (Role.GATE, Role.UP), "down_proj": (Role.DOWN,)}
    )
    """Each stack's name, and the roles whose outputs lie in it, in order."""


class ExpertStack(NamedTuple):
    """One parameter that holds the same projections of all the experts of a layer."""

    layer: int
    roles: tuple[Role, ...]

    def num_experts(self, spec: ModelSpec) -> int:
        return spec.sites[Site(Role.ROUTER, self.layer)].out_features

    def module(self, spec: ModelSpec, expert: int = 0) -> Module:
        """Describe one expert's share of the stack. All are shaped alike."""
        sites = tuple(Site(role, self.layer, expert) for role in self.roles)
        return Module(
            sites,
            widths=tuple(spec.sites[site].out_features for site in sites),
            in_features=spec.sites[sites[0]].in_features,
            has_bias=False,
            is_transposed=False,
        )


@dataclass(frozen=True, slots=True)
class KeyMap:
    """Gives each site its module's path, and recognises the other spellings of those paths."""

    trunk: str
    """The module that holds everything but the head, such as `model`."""
    layers: str
    """The name of the list of layers within the trunk."""
    names: Mapping[Role, str]
    """Each role's path within its layer, or within the trunk. Roles with one path are fused."""
    head: str = "lm_head"
    experts: ExpertKeys | None = None
    has_transposed_linears: bool = False
    """Whether the layers' linears are stored as [in_features, out_features], as in GPT-2."""
    layers_with_k_as_v: frozenset[int] = frozenset()
    """The layers whose key projection gives the value too."""
    can_be_wrapped: bool = False
    """Whether files may name the decoder as a part of a vision model. Paths never do."""

    def with_names(self, names: Mapping[Role, str]) -> "KeyMap":
        """Return the map with further roles, or with other paths for some."""
        return replace(self, names={**self.names, **names})

    def path(self, site: Site) -> str:
        """Return the path of the module that holds `site`, or the key of a constant."""
        if site.role is Role.HEAD:
            return self.head
        if site.layer is None:
            return f"{self.trunk}.{self.names[site.role]}"
        layer = self._layer_path(site.layer)
        if self.experts and site.role is Role.ROUTER:
            return _join(layer, self.experts.block, self.experts.router)
        if self.experts and site.expert is not None:
            name = self.experts.names[site.role]
            return _join(layer, self.experts.block, f"experts.{site.expert}.{name}")
        if site.role is Role.V and site.layer in self.layers_with_k_as_v:
            return f"{layer}.{self.names[Role.K]}"
        return f"{layer}.{self.names[site.role]}"

    def stacked_path(self, site: Site) -> str:
        """Do as `path` for the stacked layout, where an expert's site is in one of the stacks."""
        if not self.experts or site.layer is None:
            return self.path(site)
        block = _join(self._layer_path(site.layer), self.experts.stacked_block)
        if site.expert is not None:
            (name,) = (name for name, roles in self.experts.stacks.items() if site.role in roles)
            return f"{block}.experts.{name}"
        return f"{block}.{self.experts.router}" if site.role is Role.ROUTER else self.path(site)

    def normalise_prefix(self, key: str) -> str | None:
        """Return a checkpoint's key with the prefix of `path`, or None if it is not the model's.

        As in transformers, the trunk's name may be absent or doubled. A value head is an example
        of a tensor that lies beside the model.
        """
        prefix = f"{self.trunk}."
        bare = self.unwrap(key).removeprefix(prefix).removeprefix(prefix)
        child = bare.partition(".")[0]
        if child == self.head:
            return bare
        if child == self.layers or any(child == self.names.get(role) for role in _OUTER_ROLES):
            return prefix + bare
        return None

    def unwrap(self, path: str) -> str:
        """Translate a path from a vision wrapper's naming. Any other path is returned as is."""
        if self.can_be_wrapped:
            for prefix in _WRAPPER_PREFIXES:
                if path.startswith(prefix):
                    bare = path.removeprefix(prefix)
                    return bare if bare.partition(".")[0] == self.head else f"{self.trunk}.{bare}"
        return path

    def is_in_tower(self, path: str) -> bool:
        """Tell whether a module serves only a wrapper's images or sounds."""
        child = path.removeprefix(f"{self.trunk}.").partition(".")[0]
        return self.can_be_wrapped and child in _TOWERS

    def normalise_router(self, path: str) -> str:
        """Translate a router's path from the stacked layout. Any other path is returned as is."""
        if self.experts:
            layer = self._layer_of(path, _join(self.experts.stacked_block, self.experts.router))
            if layer is not None:
                return self.path(Site(Role.ROUTER, layer))
        return path

    def stacks_in(self, path: str) -> dict[str, ExpertStack]:
        """Return the stacks of the module at `path`, by name. Only a layer's `experts` has any."""
        if self.experts:
            layer = self._layer_of(path, _join(self.experts.stacked_block, "experts"))
            if layer is not None:
                stacks = self.experts.stacks
                return {name: ExpertStack(layer, roles) for name, roles in stacks.items()}
        return {}

    def stack_at(self, path: str) -> ExpertStack | None:
        """Return the stack that the parameter at `path` is, if it is one."""
        if not self.experts:
            return None
        module, _, name = path.rpartition(".")
        return self.stacks_in(module).get(name)

    def _layer_path(self, layer: int) -> str:
        return f"{self.trunk}.{self.layers}.{layer}"

    def _layer_of(self, path: str, name: str) -> int | None:
        """Return the layer's index, if `path` is the module `name` of some layer."""
        prefix = f"{self.trunk}.{self.layers}."
        if not path.startswith(prefix):
            return None
        index, _, rest = path.removeprefix(prefix).partition(".")
        return int(index) if rest == name and re.fullmatch(r"0|[1-9][0-9]{0,8}", index) else None


def _join(*names: str) -> str:
    return ".".join(name for name in names if name)
