"""Random adapters that take the paths of real ones, for capture and for the self-check."""

import torch
from torch import Tensor

from lora_serve.adapters.canonical import Adapter, Factors, ReplacedRows, Update
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.worker.graphs import ATTENTION_ROLES

MAX_RANK = 20
_ATTENTION_RANK = 5
_EMBEDDING_RANK = 3
_MAX_NUM_EXPERTS = 8


def make_dummy_adapters(spec: ModelSpec) -> list[Adapter]:
    """Make an adapter for each variant of graph but the base's.

    To stay small, they act only on a few experts, and on the last layer and the first of each kind.
    Each kind has widths of its own, for which the kernels must be compiled before serving.
    """
    generator = torch.Generator().manual_seed(0)
    layers = {None, spec.num_layers - 1, *spec.distinct_layers}
    sites = [
        site
        for site in spec.sites
        if site.layer in layers
        and (site.expert or 0) < _MAX_NUM_EXPERTS
        and not site.role.is_lookup
    ]

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu")

    def lora(site: Site, rank: int) -> Update:
        """Make an update as large as its input, so that an error shows beside the base's output."""
        site_spec = spec.sites[site]
        a = noise(rank, site_spec.in_features) / site_spec.in_features**0.5
        b = noise(site_spec.out_features, rank) / rank**0.5
        return Update(Factors(a, b, scale=0.75))

    def gain_and_bias(site: Site) -> Update:
        width = spec.sites[site].out_features
        return Update(gain=1 + noise(width) / 4, bias=noise(width) / 4)

    on_attention = {
        site: lora(site, _ATTENTION_RANK) for site in sites if site.role in ATTENTION_ROLES
    }
    on_linears = {site: lora(site, MAX_RANK) for site in sites if not site.role.is_norm}
    with_gains = {site: gain_and_bias(site) for site in sites}

    head = Site(Role.HEAD)
    rows = ReplacedRows(torch.arange(2), noise(2, spec.hidden_size) / spec.hidden_size**0.5)
    with_gains[head] = Update(gain=with_gains[head].gain, rows=rows)
    a = noise(_EMBEDDING_RANK, spec.vocab_size)
    b = noise(spec.hidden_size, _EMBEDDING_RANK)
    with_gains[Site(Role.EMBEDDING)] = Update(Factors(a, b, scale=0.01))
    return [Adapter(updates, spec.vocab_size) for updates in (on_attention, on_linears, with_gains)]
