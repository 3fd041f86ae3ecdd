"""Takes the decoder's modules from a file, whichever class of the model it was trained under.

A vision model's class calls a layer `model.language_model.layers.0`. Before transformers 4.52 that
was `language_model.model.layers.0`, and in its text class it is `model.layers.0`, as in the spec.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from lora_serve.adapters.peft.keys import ModuleTensors, bare_key, group_by_module
from lora_serve.adapters.storage.tensors import RawTensor
from lora_serve.checkpoint.key_map import KeyMap
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import AdapterError


class Naming(NamedTuple):
    """Where the trainer's class had the decoder. An adapter's config is written in these names."""

    key_map: KeyMap
    trunk: str
    head: str

    def saved_name(self, path: str) -> str:
        """Return what the trainer called the module that the spec has at `path`."""
        if path == self.key_map.head:
            return self.head
        child, dot, rest = path.partition(".")
        return f"{self.trunk}{dot}{rest}" if child == self.key_map.trunk else path


class Skipped(NamedTuple):
    """How many of a file's tensors are left out, since no text passes through their modules."""

    num_in_tower: int
    num_unused: int
    """Those of `ModelSpec.unused_modules`."""


class DecoderModules(NamedTuple):
    """The part of a file that acts on text."""

    modules: dict[str, ModuleTensors]
    """By their paths in the spec. One that the model lacks is kept, to be refused by name."""
    naming: Naming
    skipped: Skipped


def select_decoder(tensors: Mapping[str, RawTensor], spec: ModelSpec) -> DecoderModules:
    """Sort a file's tensors by module, under the spec's paths, and skip those that do nothing."""
    key_map = spec.key_map
    # Before the keys are parsed, since a tower has kinds of tensor that no decoder has.
    outside_tower = tensors
    if key_map.can_be_wrapped:
        outside_tower = {
            key: raw for key, raw in tensors.items() if not key_map.is_in_tower(bare_key(key))
        }
    saved_modules = group_by_module(outside_tower)
    naming = _find_naming(saved_modules, key_map)

    modules = {}
    num_unused = 0
    for name, module_tensors in saved_modules.items():
        path = key_map.unwrap(name)
        if naming.saved_name(path) != name:  # as in a model without its head
            path = name
        if path in spec.unused_modules:
            num_unused += len(module_tensors)
        else:
            modules[path] = module_tensors
    return DecoderModules(modules, naming, Skipped(len(tensors) - len(outside_tower), num_unused))


def _find_naming(names: Collection[str], key_map: KeyMap) -> Naming:
    """Read the naming from the modules' saved names. Refuse a mixture, which no class can load."""
    if not key_map.can_be_wrapped:
        return Naming(key_map, key_map.trunk, key_map.head)
    trunks = set()
    heads = set()
    for name in names:
        path = key_map.unwrap(name)
        is_in_decoder = key_map.normalise_prefix(name) == path
        is_from_class_with_head = key_map.trunk in name.split(".")
        if path == key_map.head:
            heads.add(name)
        elif is_in_decoder and is_from_class_with_head and path.startswith(key_map.trunk):
            trunks.add(name.removesuffix(path.removeprefix(key_map.trunk)))
    for spellings in (trunks, heads):
        if len(spellings) > 1:
            raise AdapterError(
                f"its keys name the decoder both {min(spellings)} and {max(spellings)}; "
                "were two adapters saved into one file?"
            )
    head = next(iter(heads), key_map.head)
    beside_head = head.removesuffix(key_map.head) + key_map.trunk
    return Naming(key_map, next(iter(trunks), beside_head), head)
