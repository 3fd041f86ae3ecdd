"""`SEQ_CLS` adapters for the tiny models, saved by PEFT, and their logits there."""

import json
import warnings
from pathlib import Path

import torch

from tests import tiny


def make_classifier(
    folder, model_folder, num_labels, seed=0, *, vocab_size=None, config=None, **lora
):
    """Save a classifier. `config` goes into a config.json beside it, as transformers saves that."""
    from peft import LoraConfig, get_peft_model

    names = tiny.Names.of(model_folder)
    settings = {"r": 4, "lora_alpha": 6, "task_type": "SEQ_CLS"} | tiny._on_attention(names) | lora
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        base = _load_base(model_folder, num_labels, vocab_size, config or {})
        model = get_peft_model(base, LoraConfig(**settings))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data += (0.15 if "score" in name else 0.05) * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=bool(vocab_size))
    if config:
        base.config.save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def reference_logits(model_folder, folder, prompts, vocab_size=None):
    """Return [len(prompts), num_labels], from the class that transformers has for the task."""
    from peft import PeftModel
    from safetensors.torch import load_file

    num_labels = len(
        load_file(folder / "adapter_model.safetensors")["base_model.model.score.weight"]
    )
    own = (
        json.loads((folder / "config.json").read_text())
        if (folder / "config.json").exists()
        else {}
    )
    config = {"pad_token_id": own["pad_token_id"]} if "pad_token_id" in own else {}
    with warnings.catch_warnings(action="ignore"):
        base = _load_base(model_folder, num_labels, vocab_size, config)
        model = PeftModel.from_pretrained(base, folder).eval()
    return torch.cat([model(input_ids=torch.tensor([list(ids)])).logits for ids in prompts])


def _load_base(model_folder, num_labels, vocab_size, config):
    """Build the classifier around the causal model's decoder.

    For the families that have no such class, transformers' generic one is mixed in as it would be.
    """
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSES
    from transformers.modeling_layers import GenericForSequenceClassification

    causal = tiny._load_base(model_folder, vocab_size)
    causal.config.num_labels = num_labels
    causal.config.update(config)
    model_class = CLASSES.get(type(causal.config), None)
    if model_class is None:
        bases = type(causal).__mro__
        family_base = next(base for base in bases if base.__name__.endswith("PreTrainedModel"))
        members = {"config_class": type(causal.config), "__module__": family_base.__module__}
        model_class = type("Classifier", (GenericForSequenceClassification, family_base), members)
    model = model_class(causal.config)
    setattr(model, model.base_model_prefix, causal.base_model)
    return model.eval()
