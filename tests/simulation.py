"""The engine's core with no model and no threads.

The simulated worker remembers what was written to each page. A token's KV holds a hash of all the
tokens up to it, and every step checks all the KV that it reads, so one wrong, stale or shared page
fails the test or changes the output. A recurrent state is such a hash too, and must agree with the
KV. Under LongRoPE the hash starts from the rotary table.

A step runs only when its result is asked for, while adapters are copied at once. So whatever is
released too early can be overwritten under it.
"""

import zlib
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from lora_serve import SamplingParams
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.core import EngineCore
from lora_serve.engine.plan import PENDING, StepResult
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo
from lora_serve.worker.sample.seq_slots import SeqSlots

VOCAB_SIZE = 3
FULL = CacheGroup()
STATE = CacheGroup(pages_per_block=3, is_state=True)


def adapter(name, pages=2):
    """Names that start with "medusa" have two heads. With "embed", they adapt the embedding."""
    return AdapterInfo(name, num_parameters=pages, vocab_size=VOCAB_SIZE)


def hash_tokens(digest, token_ids, is_long=False):
    namespace = repr(digest) + " long" * bool(is_long)
    return zlib.crc32(bytes(list(token_ids)), zlib.crc32(namespace.encode()))


def expected_output(request, long_rope_len=None):
    digest = request.adapter and request.adapter.digest
    token_ids = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        is_long = long_rope_len and len(token_ids) > long_rope_len
        token_ids.append(hash_tokens(digest, token_ids, is_long) % VOCAB_SIZE)
    return token_ids[len(request.prompt_token_ids) :]


class KV(NamedTuple):
    """What one token leaves in one page."""

    place: tuple
    """Its cache group, and the page's place in the block."""
    previous_hash: int
    hash: int


class State(NamedTuple):
    """What one page of a recurrent state holds."""

    place: tuple
    num_tokens: int
    hash: int


class SimulatedExecutor:
    def __init__(self, capacity):
        self.capacity = capacity
        self.plans = []
        self.broken = set()
        self._memory = {}
        self._slots = SeqSlots(capacity, torch.device("cpu"))
        self.in_flight = deque()
        self._last_token_ids = []

    def submit(self, plan):
        plan.validate(self.capacity)
        assert plan.step_id == len(self.plans)
        assert len(plan.input_ids) <= self.capacity.max_num_batched_tokens
        assert len(self.in_flight) < self.capacity.max_in_flight
        self.plans.append(plan)
        self.in_flight.append(plan)

    def result(self):
        plan = self._fill_in_pending(self.in_flight.popleft())
        seq_indices = np.arange(len(plan.query_lens)).repeat(plan.query_lens)
        hashes = [self._forward(plan, seq, token) for token, seq in enumerate(seq_indices)]
        self._advance_states(plan, hashes)
        row_slots = self._slots.advance(plan, torch.tensor(plan.input_ids))
        for token, slot in zip(plan.logits_indices, row_slots, strict=True):
            if slot >= 0:
                history = self._slots.histories[slot, : plan.positions[token] + 1].tolist()
                assert self._hash(plan, seq_indices[token], history) == hashes[token]

        token_ids = [
            hashes[token] % VOCAB_SIZE if target < 0 else target
            for token, target in zip(
                plan.logits_indices, plan.target_token_ids.tolist(), strict=True
            )
        ]
        no_tops = [[]] * len(token_ids)
        drafts = [[0, 1] for _ in plan.drafters]
        self._last_token_ids = token_ids
        return StepResult(token_ids, [0.0] * len(token_ids), no_tops, no_tops, drafts)

    def read_adapter(self, info):
        if info.digest in self.broken:
            raise AdapterError("broken")
        num_draft_heads = 2 if info.digest.startswith("medusa") else 0
        return AdapterSize(info.num_parameters, num_draft_heads, info.digest.startswith("embed"))

    def copy_adapter(self, info, pages, handle):
        self._memory |= dict.fromkeys(pages, (info.digest, pages, handle))

    def drop_adapter(self, handle, host_copy):
        pass

    def _fill_in_pending(self, plan):
        pending = np.flatnonzero(plan.input_ids == PENDING)
        assert not any(str(self._digest(plan, token)).startswith("embed") for token in pending)
        input_ids = plan.input_ids.copy()
        input_ids[pending] = [self._last_token_ids[row] for row in plan.pending_rows]
        return replace(plan, input_ids=input_ids)

    def _forward(self, plan, seq, token):
        """Read and write one token's KV in every group, and return its hash."""
        position = int(plan.positions[token])
        hashes = set()
        for group_id, group in enumerate(self.capacity.cache_groups):
            if group.is_state:
                continue
            start, end = plan.block_table_starts[group_id, seq : seq + 2]
            for page in range(group.pages_per_block):
                pages = plan.block_tables[start + page : end : group.pages_per_block].tolist()
                place = (group_id, page)
                first = max(0, position - group.window + 1) if group.window else 0
                previous = self._hash(plan, seq, []) if first == 0 else None
                for earlier in range(first, position):
                    kv = self._memory[pages[earlier // BLOCK_SIZE]][earlier % BLOCK_SIZE]
                    assert kv.place == place and previous in (None, kv.previous_hash)
                    previous = kv.hash
                own = zlib.crc32(bytes([plan.input_ids[token]]), previous)
                self._write(pages[position // BLOCK_SIZE], position, KV(place, previous, own))
                hashes.add(own)
        (agreed,) = hashes
        return agreed

    def _advance_states(self, plan, hashes):
        """Run each state over its tokens. No sequence may write a page that another one names."""
        users = defaultdict(set)
        written = []
        for group_id, group in enumerate(self.capacity.cache_groups):
            if not group.is_state:
                continue
            for seq, start in enumerate(plan.block_table_starts[group_id, :-1]):
                table = plan.block_tables[start : start + 2 * group.pages_per_block]
                for page, (source, target) in enumerate(table.reshape(2, -1).T.tolist()):
                    self._advance_state(plan, seq, (group_id, page), source, target, hashes)
                    users[source].add(seq)
                    users[target].add(seq)
                    written.append(target)
        assert all(len(users[page]) == 1 for page in written)

    def _advance_state(self, plan, seq, place, source, target, hashes):
        first = plan.query_start_loc[seq]
        position = plan.positions[first]
        state = self._memory[source] if position else State(place, 0, self._hash(plan, seq, []))
        assert isinstance(state, State) and state[:2] == (place, position)
        for index in range(plan.query_lens[seq]):
            own = zlib.crc32(bytes([plan.input_ids[first + index]]), state.hash)
            assert own == hashes[first + index]
            state = State(place, state.num_tokens + 1, own)
            if index + 1 == plan.state_lens[seq]:
                self._memory[target] = state

    def _hash(self, plan, seq, token_ids):
        digest = self._digest(plan, plan.query_start_loc[seq])
        return hash_tokens(digest, token_ids, is_long=plan.rope_offsets[seq])

    def _write(self, page, position, kv):
        if not isinstance(self._memory.get(page), dict):
            self._memory[page] = {}
        self._memory[page][position % BLOCK_SIZE] = kv

    def _digest(self, plan, token):
        if plan.token_lora_indices[token] < 0:
            return None
        handle = plan.adapters[plan.token_lora_indices[token]]
        digest, pages, _ = self._memory[handle.descriptor_page]
        assert all(self._memory[page] == (digest, pages, handle) for page in pages)
        return digest


class PendingTasks(list):
    """Background tasks that wait here until the test calls them."""

    def run_read(self, work, then):
        def finish():
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            then(outcome)

        self.append(finish)

    run_copy = run_read

    def run_mask(self, grammar, work, then):
        self.run_read(work, then)
        return Future()


class AnythingMatcher:
    """A grammar that allows every token but bars the second draft. "broken" fails after a token."""

    def __init__(self, request):
        self._is_broken = request.params.grammar == "broken"

    def masks(self, new_token_ids, draft_token_ids):
        if self._is_broken and new_token_ids:
            raise ValueError("broken")
        return [b"mask"] * (1 + len(draft_token_ids[:1]))


class Simulation:
    def __init__(
        self,
        pages=64,
        max_model_len=128,
        max_num_seqs=8,
        max_num_batched_tokens=32,
        max_loras=None,
        groups=(FULL,),
        long_rope_len=None,
        max_in_flight=1,
        policy=None,
        **drafting,
    ):
        limits = (max_model_len, max_num_seqs, max_num_batched_tokens, max_loras)
        self.capacity = Capacity(
            pages, 1, *limits, groups, long_rope_len, max_in_flight, **drafting
        )
        self.executor = SimulatedExecutor(self.capacity)
        self.pending = PendingTasks()
        self.core = EngineCore(self.executor, self.capacity, self.pending, AnythingMatcher, policy)
        self.scheduler = self.core.scheduler
        self.loader = self.core.adapter_loader
        self.requests = {}
        self.outputs = defaultdict(list)
        self.ended = {}
        """By request id: the finish reason, "aborted", or the name of the error's type."""

    @property
    def stats(self):
        return self.core.snapshot().stats

    def submit(
        self,
        prompt,
        max_tokens=4,
        info=None,
        salt="",
        tenant="",
        weight=1,
        priority=0,
        predict=None,
        **params,
    ):
        """`predict` is given the right output, and returns the request's prediction."""
        limits = ModelLimits(self.capacity.max_model_len, VOCAB_SIZE, frozenset())
        params = SamplingParams(max_tokens=max_tokens, **params)
        request_id = str(len(self.requests))
        request = admit(prompt, params, info, limits, request_id=request_id, cache_salt=salt)
        request = replace(request, tenant=tenant, tenant_weight=weight, priority=priority)
        if predict:
            prediction = predict(expected_output(request, self.capacity.long_rope_len))
            request = replace(request, prediction_token_ids=tuple(prediction))
        self.requests[request_id] = request
        self.core.add_request(request)
        return request_id

    def abort(self, request_id):
        self.core.abort_request(request_id)
        self.ended[request_id] = "aborted"

    def tokens(self, request_id):
        return [token.id for output in self.outputs[request_id] for token in output.tokens]

    def is_right(self, request_id):
        """Tell whether a request has given all its tokens, and the right ones."""
        expected = expected_output(self.requests[request_id], self.capacity.long_rope_len)
        return self.tokens(request_id) == expected

    def num_cached_tokens(self, prompt, max_tokens=1, *args, **params):
        """Run a request to its end, and return how much of its prompt came from the cache."""
        request_id = self.submit(prompt, max_tokens, *args, **params)
        self.run()
        assert self.is_right(request_id)
        return self.outputs[request_id][0].num_cached_tokens

    def step(self, finish_tasks=True):
        while finish_tasks and self.pending:
            self.pending.pop(0)()
        for output in self.core.step():
            assert output.request_id not in self.ended
            self.outputs[output.request_id].append(output)
            if output.is_last:
                self.ended[output.request_id] = output.finish_reason or type(output.error).__name__
        self.check_accounts()

    def run(self, max_num_steps=5000):
        for _ in range(max_num_steps):
            self.step()
            if self.core.is_idle and not self.pending:
                assert not self.scheduler.seqs, "the step loop would sleep with work left"
                return
        raise AssertionError(f"starved: {list(self.scheduler.seqs)}")

    def check_accounts(self):
        scheduler = self.scheduler
        allocator = self.core.allocator
        adapters = scheduler.adapter_cache.adapters.values()

        in_a_step = [seq for step in scheduler.in_flight for seq, _ in step.batch]
        holders = {*scheduler.running, *in_a_step}
        tables = [table for seq in holders for table in (*seq.block_tables, seq.outgoing_pages)]
        kv_pages = {page for table in tables for page in table} - {self.capacity.spare_page}
        adapter_pages = [page for adapter in adapters for page in adapter.pages]
        assert len(kv_pages | set(adapter_pages)) == len(kv_pages) + len(adapter_pages)
        assert allocator.num_held == len(kv_pages) + len(adapter_pages)
        assert allocator.num_held + allocator.num_available == self.capacity.num_pages

        users = Counter(seq.digest for seq in holders if seq.digest)
        assert users == +Counter({adapter.info.digest: adapter.ref_count for adapter in adapters})
        assert not any(seq.block_tables or seq.adapter for seq in scheduler.waiting)
        assert len(adapters) <= (self.capacity.max_loras or len(adapters))
        assert len({seq.slot for seq in holders}) == len(holders) <= self.capacity.max_num_seqs
        for plan in self.executor.in_flight:
            assert self._pages_read_by(plan) <= kv_pages

    def _pages_read_by(self, plan):
        """A plan may also name blocks that lie before a window, which the last step has left."""
        pages = set()
        first_positions = plan.positions[plan.query_start_loc[:-1]].tolist()
        for group, starts in zip(self.capacity.cache_groups, plan.block_table_starts, strict=True):
            for position, (start, end) in zip(first_positions, pairwise(starts), strict=True):
                num_left = group.first_live_block(position) * group.pages_per_block
                pages.update(plan.block_tables[start + num_left : end].tolist())
        return pages
