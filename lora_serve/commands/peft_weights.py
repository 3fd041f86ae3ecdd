"""Puts the dequantised weights that the server runs on into a model of transformers.

The formats' own libraries would need a GPU or round activations too, and none knows our own.
"""

from typing import Any

import torch
from torch import Tensor

from lora_serve.adapters.canonical import Update
from lora_serve.adapters.convert.embeddings import HEAD
from lora_serve.checkpoint.spec import ModelSpec, Module, Site
from lora_serve.checkpoint.weights import Weights, share_of


@torch.no_grad()
def write_decoder(model: Any, weights: Weights) -> None:
    """Overwrite all of the model's decoder: everything that text passes through, but the head."""
    spec = weights.spec
    for site in spec.sites.keys() - {HEAD}:
        weight, module = _find_weight(model, spec, site)
        if site.role.is_lookup:
            weight.copy_(weights.dense(site))
            continue
        outputs = share_of(module, site, torch.arange(module.out_features))
        by_output = weight.t() if module.is_transposed else weight
        by_output[outputs] = weights.dense(site).float()
        if (bias := weights.bias(site)) is not None:
            _find(model, spec, f"{spec.key_map.path(site)}.bias")[outputs] = bias.float()
    for site in spec.constants:
        _find(model, spec, spec.key_map.path(site)).copy_(weights.constant(site))


@torch.no_grad()
def write_head(head: Any, weights: Weights, update: Update | None = None) -> None:
    """Give the head a weight of its own, and keep only the rows that `update` replaces."""
    weight = head.weight.clone()
    num_rows = min(len(weight), weights.spec.vocab_size)
    weight[:num_rows] = weights.dense(HEAD, slice(num_rows))
    if update and update.rows:
        weight[update.rows.ids] = head.weight[update.rows.ids]
    head.weight = torch.nn.Parameter(weight)


def _find_weight(model: Any, spec: ModelSpec, site: Site) -> tuple[Tensor, Module]:
    """Return the tensor that holds a site's weight, and the sites that share that tensor."""
    key_map = spec.key_map
    path = key_map.stacked_path(site)
    if site.expert is None:
        return _find(model, spec, f"{path}.weight"), spec.modules[key_map.path(site)]
    stack = key_map.stack_at(path)
    assert stack
    return _find(model, spec, path)[site.expert], stack.module(spec, site.expert)


def _find(model: Any, spec: ModelSpec, key: str) -> Tensor:
    """Look a key up in the decoder, which a vision model holds under another name."""
    path, _, name = key.removeprefix(f"{spec.key_map.trunk}.").rpartition(".")
    return getattr(model.get_decoder().get_submodule(path), name)
