"""What the random model should give: by transformers and PEFT, or else by the formula.

On a quantised base, both compute with the values that the weights were rounded to.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from lora_kernels.quantized import dense
from lora_serve.checkpoint.quantization.at_load import as_served
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.identity import AdapterInfo

from .model import LORA_SCALE, RandomAdapters, RandomWeights, spec_of


class Peft:
    """transformers' model with PEFT's adapters, all in `dtype`."""

    name = "transformers and PEFT"

    def __init__(
        self,
        config: dict[str, Any],
        adapters: list[AdapterInfo],
        dtype: torch.dtype,
        device: torch.device,
        quantization: str | None = None,
    ) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoConfig, AutoModelForCausalLM

        self._device = device
        weights = as_served(RandomWeights(spec_of(config), device), quantization)
        paths = {module.sites[0]: path for path, module in weights.spec.modules.items()}
        with device:
            base = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config), dtype=dtype, attn_implementation="eager"
            )
        base.load_state_dict(
            {f"{path}.weight": dense(weights.stored(site)) for site, path in paths.items()}
        )

        self._model: Any = None
        for info in adapters:
            updates = RandomAdapters(device).load(info, weights).updates
            rank = len(next(iter(updates.values())).factors.a)
            lora = LoraConfig(
                r=rank, lora_alpha=LORA_SCALE * rank, target_modules=[paths[s] for s in updates]
            )
            if self._model is None:
                self._model = get_peft_model(base, lora, info.digest, autocast_adapter_dtype=False)
            else:
                self._model.add_adapter(info.digest, lora, autocast_adapter_dtype=False)
            for site, update in updates.items():
                layer = base.get_submodule(paths[site])
                layer.lora_A[info.digest].weight.data.copy_(update.factors.a)
                layer.lora_B[info.digest].weight.data.copy_(update.factors.b)
        self._model.eval()

    @torch.no_grad()
    def logits(self, tokens: Sequence[int], adapter: AdapterInfo | None) -> Tensor:
        ids = torch.tensor([tokens], device=self._device)
        name = adapter.digest if adapter else "__base__"
        return self._model(input_ids=ids, adapter_names=[name], use_cache=False).logits[0].float()


class Formula:
    """Llama in plain torch, sharing no code with the engine's model."""

    name = "the formula in plain torch"

    def __init__(
        self,
        config: dict[str, Any],
        adapters: list[AdapterInfo],
        dtype: torch.dtype,
        device: torch.device,
        quantization: str | None = None,
    ) -> None:
        self._spec = spec_of(config)
        self._theta = config["rope_parameters"]["rope_theta"]
        weights = as_served(RandomWeights(self._spec, device), quantization)
        sites = [module.sites[0] for module in self._spec.modules.values()]
        self._weights = {site: dense(weights.stored(site)).to(dtype) for site in sites}
        self._updates = {
            info: RandomAdapters(device).load(info, weights).updates for info in adapters
        }

    def logits(self, tokens: Sequence[int], adapter: AdapterInfo | None) -> Tensor:
        updates = self._updates[adapter] if adapter else {}

        def linear(x: Tensor, site: Site) -> Tensor:
            y = x @ self._weights[site].T
            if site in updates:
                factors = updates[site].factors
                y = y + factors.scale * (x @ factors.a.to(x).T @ factors.b.to(x).T)
            return y

        def norm(x: Tensor, site: Site) -> Tensor:
            return rms_norm(x, x.shape[-1:], self._weights[site], self._spec.norm_eps)

        x = self._weights[Site(Role.EMBEDDING)][list(tokens)]
        for layer in range(self._spec.num_layers):
            h = norm(x, Site(Role.ATTENTION_NORM, layer))
            q, k, v = (linear(h, Site(role, layer)) for role in (Role.Q, Role.K, Role.V))
            x = x + linear(self._attend(q, k, v), Site(Role.O, layer))
            h = norm(x, Site(Role.MLP_NORM, layer))
            inner = silu(linear(h, Site(Role.GATE, layer))) * linear(h, Site(Role.UP, layer))
            x = x + linear(inner, Site(Role.DOWN, layer))
        return linear(norm(x, Site(Role.FINAL_NORM)), Site(Role.HEAD)).float()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        head_dim = self._spec.layers[0].mixer.head_dim
        q, k, v = (part.unflatten(1, (-1, head_dim)) for part in (q, k, v))
        group_size = q.shape[1] // k.shape[1]
        q = self._rotate(q)
        k = self._rotate(k).repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)

        scores = torch.einsum("qhd,khd->hqk", q, k).float() / head_dim**0.5
        is_future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
        shares = scores.masked_fill(is_future, -torch.inf).softmax(dim=-1).to(v.dtype)
        return torch.einsum("hqk,khd->qhd", shares, v).flatten(1)

    def _rotate(self, heads: Tensor) -> Tensor:
        num_tokens, _, head_dim = heads.shape
        frequencies = self._theta ** (-torch.arange(0, head_dim, 2, device=heads.device) / head_dim)
        angles = torch.arange(num_tokens, device=heads.device)[:, None, None] * frequencies
        first, second = heads.float().chunk(2, dim=-1)
        turned = (
            first * angles.cos() - second * angles.sin(),
            second * angles.cos() + first * angles.sin(),
        )
        return torch.cat(turned, dim=-1).to(heads.dtype)


Reference = Peft | Formula


def best_reference() -> type[Reference]:
    return Peft if find_spec("peft") and find_spec("transformers") else Formula
