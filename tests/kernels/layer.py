"""A decoder layer that calls every operation that a real one can, for tests of a whole backend."""

from typing import NamedTuple

import torch

from lora_kernels.interface import NormWeights
from lora_kernels.metadata import AttentionLayer, KVPlace, Projection, StatePlace, state_cell_bytes
from lora_kernels.pool import BLOCK_SIZE, ceil_div
from tests.kernels.harness import Pages, kv_bytes, random_cos_sin, random_delta_net

_RANKS = (3, 17)
_MAX_SEQ_LEN = 64
_NUM_QKV_SITES = 3
_CONV_WIDTH = 4


class LayerSizes(NamedTuple):
    """The defaults are small and awkward."""

    hidden_size: int = 37
    num_heads: int = 6
    num_kv_heads: int = 2
    head_dim: int = 20
    window: int | None = 23
    num_experts: int = 5
    top_k: int = 3
    expert_size: int = 21
    rotary_dim: int = 14
    num_key_heads: int = 1
    num_value_heads: int = 2
    key_dim: int = 11
    value_dim: int = 18


class BlockTables(NamedTuple):
    """One sequence's pages."""

    kv: list[int]
    state: list[int]


class Layer:
    """Attention, a delta net and a mixture of experts, with two adapters on the first and last."""

    def __init__(self, backend, sizes=None):
        sizes = sizes or LayerSizes()
        self.backend = backend
        self.sizes = sizes
        dtype = backend.activation_dtype
        q_width = sizes.num_heads * sizes.head_dim
        kv_width = sizes.num_kv_heads * sizes.head_dim
        self.qkv_sites = Projection(0, (q_width, kv_width, kv_width))
        self.expert_sites = Projection(_NUM_QKV_SITES, (2 * sizes.expert_size,))

        layer_bytes = kv_bytes(sizes.num_kv_heads, sizes.head_dim, dtype)
        self.attention = AttentionLayer(
            sizes.num_heads,
            sizes.num_kv_heads,
            sizes.head_dim,
            scale=0.2,
            window=sizes.window,
            place=KVPlace(group=0, pages_per_block=2, page=1, offset=layer_bytes),
        )
        self.sharing_attention = self.attention._replace(softcap=3.0, shares_kv=True)
        cell_bytes = state_cell_bytes(sizes.key_dim, sizes.value_dim, _CONV_WIDTH)
        self.pages = Pages.full_of_nan(
            dtype,
            dtype,
            num_sites=_NUM_QKV_SITES + sizes.num_experts,
            page_bytes=max(2 * layer_bytes, cell_bytes),
            num_pages=1000,
            device=backend.device,
        )
        self.descriptors = [self._write_adapter(rank) for rank in _RANKS]
        self.cos_sin = random_cos_sin(_MAX_SEQ_LEN, sizes.rotary_dim).to(backend.device)
        self.delta_net = random_delta_net(
            sizes.num_key_heads,
            sizes.num_value_heads,
            sizes.key_dim,
            sizes.value_dim,
            StatePlace(1, pages_per_block=sizes.num_value_heads, first_cell=0, cells_per_page=1),
            _CONV_WIDTH,
            backend.device,
        )
        value_size = sizes.num_value_heads * sizes.value_dim

        norm_weight = self.random(sizes.hidden_size).float()
        self.norm = NormWeights(norm_weight, None, 1e-5, subtracts_mean=False)
        self.head_norms = self.random(sizes.num_heads + sizes.num_kv_heads, sizes.head_dim).float()
        self.expert_scales = self.random(sizes.num_experts).float()
        self.sharing_q = self._random_linear(q_width, sizes.hidden_size)
        self.delta_qkv = self._random_linear(self.delta_net.conv_weight.shape[1], sizes.hidden_size)
        self.zba = self._random_linear(value_size + 2 * sizes.num_value_heads, sizes.hidden_size)
        self.delta_out = self._random_linear(sizes.hidden_size, value_size)
        self.qkv = self._random_linear(q_width + 2 * kv_width, sizes.hidden_size)
        self.out = self._random_linear(sizes.hidden_size, q_width)
        self.router = self._random_linear(sizes.num_experts, sizes.hidden_size)
        self.up = self._random_linear(sizes.num_experts, 2 * sizes.expert_size, sizes.hidden_size)
        self.down = self._random_linear(sizes.num_experts, sizes.hidden_size, sizes.expert_size)

    def random(self, *shape):
        return torch.randn(shape, device=self.backend.device, dtype=self.backend.activation_dtype)

    def take_block_tables(self):
        num_blocks = ceil_div(_MAX_SEQ_LEN, BLOCK_SIZE)
        kv = self.pages.take(num_blocks * self.attention.place.pages_per_block)
        state = self.pages.take(self.delta_net.place.pages_per_block)
        return BlockTables(kv, state + state)

    def step(self, chunks, lora_indices, block_tables=None):
        """Return the batch and the mapping of a step. Each argument has an item per sequence."""
        block_tables = block_tables or [self.take_block_tables() for _ in chunks]
        of_seqs = zip(lora_indices, chunks, strict=True)
        of_tokens = [index for index, chunk in of_seqs for _ in chunk]
        mapping = self.pages.mapping(self.backend, self.descriptors, of_tokens, max(_RANKS))
        groups = zip(*block_tables, strict=True)
        return self.pages.batch(chunks, *groups), mapping

    def __call__(self, x, batch, mapping):
        backend = self.backend
        mixed = self._attend(x, batch, mapping)
        backend.add(mixed, self._recur(x, batch))
        backend.scale(mixed, 0.7)
        return self._mix_experts(backend.norm(mixed, self.norm, x), mapping)

    def _attend(self, x, batch, mapping):
        backend = self.backend
        qkv = backend.linear_with_lora(x, self.qkv, self.qkv_sites, mapping)
        backend.affine(qkv, qkv, self.qkv_sites, mapping)
        qkv = backend.norm_heads(qkv, self.head_norms, 1e-6)
        backend.store_kv(qkv, self.cos_sin, self.attention, batch)
        attended = backend.attend(qkv, self.attention, batch)

        q = backend.linear(x, self.sharing_q)
        backend.store_kv(q, self.cos_sin, self.sharing_attention, batch)
        gates = backend.attend(q, self.sharing_attention, batch)
        return backend.linear(backend.gate(attended, gates, "sigmoid"), self.out)

    def _recur(self, x, batch):
        backend = self.backend
        zba = backend.linear(x, self.zba)
        y = backend.delta_net(backend.linear(x, self.delta_qkv), zba, self.delta_net, batch)
        return backend.linear(backend.gate(y, zba, "silu"), self.delta_out)

    def _mix_experts(self, x, mapping):
        backend = self.backend
        num_experts = self.sizes.num_experts
        router_logits = backend.linear(x, self.router)
        routing = backend.route(router_logits, self.sizes.top_k, True, self.expert_scales)
        backend.softcap(routing.weights, 2.0)  # Like logits, these are float32 on every backend.
        segments = backend.group_rows(routing.expert_ids, num_experts)
        mapping = backend.map_to_experts(mapping, routing.expert_ids, num_experts, 1)

        rows = backend.repeat_rows(x, self.sizes.top_k)
        up = backend.grouped_linear(rows, self.up, segments)
        backend.add_lora(up, rows, self.expert_sites, mapping)
        down = backend.grouped_linear(backend.activate(up, "swiglu"), self.down, segments)
        return backend.combine(down, routing.weights)

    def _random_linear(self, *shape):
        return self.backend.pack([self.random(*shape) / shape[-1] ** 0.5])

    def _write_adapter(self, rank):
        packer = self.pages.packer()
        widths = self.qkv_sites.widths + self.expert_sites.widths * self.sizes.num_experts
        for site, width in enumerate(widths):
            a = torch.randn(rank, self.sizes.hidden_size)
            packer.add_factors(site, a, torch.randn(width, rank), scale=0.02)
        packer.add_affine(0, *torch.randn(2, widths[0]))
        return self.pages.write(packer)
