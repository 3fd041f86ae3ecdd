"""Loads a model with transformers, and an adapter into it with PEFT, as its trainer had them."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.initialization import no_init_weights

from lora_serve.adapters.peft.keys import SCORE
from lora_serve.adapters.peft.naming import Naming
from lora_serve.adapters.storage.files import LORA_CONFIG
from lora_serve.checkpoint.families import WRAPPERS
from lora_serve.checkpoint.quantization.at_load import as_served
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.commands.peft_weights import write_decoder, write_head

_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_OPTIONS = {
    "dtype": torch.float32,
    "attn_implementation": "eager",
    "experts_implementation": "eager",
}


def load_base(folder: Path, weights: Weights, vocab_size: int, quantization: str | None) -> Any:
    """Load the model's own class in float32, and resize it to the adapter's vocabulary.

    A quantised checkpoint becomes an ordinary model. `--quantization` rounds only the decoder here.
    """
    spec = weights.spec
    is_wrapper = spec.family in WRAPPERS
    auto_class = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    if spec.quantization:
        model = _build_dequantized(auto_class, folder, weights)
    else:
        model = auto_class.from_pretrained(folder, **_OPTIONS)
    if quantization:
        write_decoder(model, as_served(weights, quantization))
    if vocab_size != spec.vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def _build_dequantized(auto_class: Any, folder: Path, weights: Weights) -> Any:
    """Build the model without its quantiser. Any tower is left without weights."""
    with no_init_weights():
        model = auto_class.from_config(AutoConfig.from_pretrained(folder), **_OPTIONS)
    model.tie_weights()
    write_decoder(model, weights)
    if not weights.spec.is_head_tied:
        write_head(model.get_output_embeddings(), weights)
    return model


def add_score_head(model: Any, spec: ModelSpec, num_labels: int) -> None:
    """Give the model a classifier's head, which transformers has no class for in some families."""
    model.add_module(SCORE, torch.nn.Linear(spec.hidden_size, num_labels, bias=False))


def load_adapter(model: Any, folder: Path, naming: Naming) -> torch.nn.Module:
    """Have PEFT load the adapter into `model`, and return the adapted model."""
    with tempfile.TemporaryDirectory() as links:
        _link_for_peft(folder, Path(links))
        if _has_names(model, naming):
            return PeftModel.from_pretrained(model, links)
        trainers_model = _TrainersModel(model, naming)
        PeftModel.from_pretrained(trainers_model, links)
    # PEFT replaces a module in its parent, and only the heads have another parent there.
    model.set_output_embeddings(trainers_model.get_output_embeddings())
    if hasattr(model, SCORE):
        model.add_module(SCORE, trainers_model.get_submodule(SCORE))
    return model


class _TrainersModel(torch.nn.Module):
    """Holds a model's trunk and head under the names that the trainer's class gave them.

    Under any other names PEFT would skip every tensor, and give the base's output. That class
    itself may not be loadable: it may be gone from transformers, or the base may lack its tower.
    """

    def __init__(self, model: Any, naming: Naming) -> None:
        super().__init__()
        self._embedding = naming.saved_name(naming.key_map.path(Site(Role.EMBEDDING)))
        self._head = naming.head
        self._add_at(naming.trunk, model.get_decoder())
        self._add_at(naming.head, model.get_output_embeddings())
        if hasattr(model, SCORE):
            self._add_at(SCORE, model.get_submodule(SCORE))
        self.config = PreTrainedConfig()
        self.config.update({"tie_word_embeddings": model.config.tie_word_embeddings})
        self._tied_weights_keys = {f"{self._head}.weight": f"{self._embedding}.weight"}
        self.base_model_prefix = model.base_model_prefix
        self.prepare_inputs_for_generation = model.prepare_inputs_for_generation

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.get_submodule(self._embedding)

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.get_submodule(self._head)

    def _add_at(self, path: str, module: torch.nn.Module) -> None:
        *parent_names, name = path.split(".")
        parent: torch.nn.Module = self
        for parent_name in parent_names:
            if not hasattr(parent, parent_name):
                parent.add_module(parent_name, torch.nn.Module())
            parent = parent.get_submodule(parent_name)
        parent.add_module(name, module)


def _has_names(model: torch.nn.Module, naming: Naming) -> bool:
    """Tell whether the model's class names the decoder as the trainer's did."""
    layers = naming.saved_name(f"{naming.key_map.trunk}.{naming.key_map.layers}")
    return {layers, naming.head} <= dict(model.named_modules()).keys()


def _link_for_peft(folder: Path, links: Path) -> None:
    """Link to the adapter's files under the names that PEFT reads.

    It would look on the Hub for weights that are saved as model.safetensors.
    """
    targets = {name: name for name in (LORA_CONFIG, *_PEFT_WEIGHTS)}
    if not any((folder / name).exists() for name in _PEFT_WEIGHTS):
        targets["adapter_model.safetensors"] = "model.safetensors"
    for link, name in targets.items():
        (links / link).symlink_to((folder / name).absolute())
