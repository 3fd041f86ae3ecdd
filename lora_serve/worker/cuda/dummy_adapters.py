"""Random adapters that take the paths of real ones, for capture and for the self-check."""

import torch

from lora_serve.adapters.canonical import Adapter, Factors, ReplacedRows, Update
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.worker.graphs import ATTENTION_ROLES

MAX_RANK = 20
_EXPERTS = 8
_LOOKUP_RANK = 3


def make_dummy_adapters(spec: ModelSpec) -> list[Adapter]:
    """One for each reach of a graph. To stay small, they act on the outermost layers and a few experts."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        site: (site_spec.in_features, site_spec.out_features)
        for site, site_spec in spec.sites.items()
        if site.layer in (None, 0, spec.num_layers - 1)
        and (site.expert or 0) < _EXPERTS
        and not site.role.is_lookup
    }

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu")

    def factors(site: Site, rank: int) -> Factors:
        """The update is about as large as the input, so an error in it shows beside the base's output."""
        inputs, outputs = shapes[site]
        return Factors(
            noise(rank, inputs) / inputs**0.5, noise(outputs, rank) / rank**0.5, scale=0.75
        )

    attention = {site: Update(factors(site, 5)) for site in shapes if site.role in ATTENTION_ROLES}
    linears = {site: Update(factors(site, MAX_RANK)) for site in shapes if not site.role.is_norm}
    rest = {
        site: Update(None, 1 + noise(width) / 4, noise(width) / 4)
        for site, (_, width) in shapes.items()
    }
    rows = ReplacedRows(torch.arange(2), noise(2, spec.hidden_size) / spec.hidden_size**0.5)
    rest[Site(Role.HEAD)] = Update(gain=rest[Site(Role.HEAD)].gain, rows=rows)
    a, b = noise(_LOOKUP_RANK, spec.vocab_size), noise(spec.hidden_size, _LOOKUP_RANK)
    rest[Site(Role.EMBEDDING)] = Update(Factors(a, b, scale=0.01))
    return [Adapter(updates, spec.vocab_size) for updates in (attention, linears, rest)]
