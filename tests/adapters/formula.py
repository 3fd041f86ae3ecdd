"""The canonical form's formulas on a transformers model, to check conversion with no engine."""

import re

import torch

from lora_serve.checkpoint.spec import Role, Site
from tests import tiny


@torch.no_grad()
def canonical_logprobs(model_folder, base, adapter, token_ids):
    model = tiny.reference_model(model_folder)
    names = tiny.Names.of(model_folder)
    for path, module in base.spec.modules.items():
        site = module.sites[0]
        if hasattr(model.base_model, "language_model"):
            path = re.sub(r"^model\.", "model.language_model.", path)
        if site.role.is_lookup or site.role is Role.HEAD:
            _set_table(model.get_submodule(path), base, adapter, site)
        elif not any(site in adapter.updates for site in module.sites):
            continue
        elif site.role.is_norm:
            update, norm = adapter.updates[site], model.get_submodule(path)
            norm.weight.copy_(update.gain - base.spec.sites[site].weight_offset)
            if update.bias is not None:
                norm.bias.copy_(update.bias)
        elif site.role is Role.ROUTER or site.expert is not None:
            _expert_weight(model, names, site).copy_(
                _linear(base.dense(site), None, adapter.updates[site])[0]
            )
        else:
            updates = adapter.updates
            pairs = [_linear(base.dense(s), base.bias(s), updates.get(s)) for s in module.sites]
            weight, bias = (_fuse(module, parts) for parts in zip(*pairs, strict=True))
            _set(model.get_submodule(path), weight.t() if module.is_transposed else weight, bias)
    return tiny.logprobs_of(model, token_ids)


def _fuse(module, parts):
    """Lay the sites' outputs out as transformers does."""
    if module.is_repeated:
        assert torch.equal(*parts)
        return parts[0]
    by_head = [part.unflatten(0, (module.num_interleaved_heads, -1)) for part in parts]
    return torch.cat(by_head, dim=1).flatten(0, 1)


def _linear(weight, bias, update):
    weight, bias = weight.float(), torch.zeros(len(weight)) if bias is None else bias.float()
    if update is None:
        return weight, bias
    if factors := update.factors:
        weight = weight + factors.scale * factors.b.float() @ factors.a.float()
    if update.gain is not None:
        weight, bias = update.gain[:, None] * weight, update.gain * bias
    return weight, bias if update.bias is None else bias + update.bias


def _set_table(layer, base, adapter, site):
    update, weight = adapter.updates.get(site), base.dense(site).float()
    known = len(weight)
    length = known if site.role is Role.POSITIONS else adapter.vocab_size
    table = torch.cat([weight, torch.full((max(length - known, 0), weight.shape[1]), torch.nan)])
    if update and update.rows:
        assert update.rows.ids.tolist() == sorted(set(update.rows.ids.tolist()))
        table[update.rows.ids] = update.rows.values.float()
    if site == Site(Role.HEAD):
        weight, bias = _linear(table[:known], None, update)
        bias = torch.cat([bias, torch.zeros(len(table) - known)])
        _set(layer, torch.cat([weight, table[known:]])[:length], bias[:length])
    else:
        layer.padding_idx = None  # it may be among the rows that were trimmed
        layer.weight = torch.nn.Parameter(_linear(table[:length].t(), None, update)[0].t())


def _expert_weight(model, names, site):
    layer = model.get_decoder().layers[site.layer]
    if site.role is Role.ROUTER:
        return layer.get_submodule(names.router).weight
    experts = layer.get_submodule(names.experts)
    if site.role is Role.DOWN:
        return experts.down_proj[site.expert]
    return experts.gate_up_proj[site.expert].chunk(2)[site.role is Role.UP]


def _set(layer, weight, bias):
    layer.weight, layer.bias = torch.nn.Parameter(weight.contiguous()), torch.nn.Parameter(bias)
