"""The engine's core with no model and no threads.

The simulated worker remembers what was written to each page. A token's KV holds a hash of all the
tokens up to it, and every step checks all the KV that it reads, so one wrong, stale or shared page
fails the test or changes the output.
"""

import zlib
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from lora_serve import SamplingParams
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.core import EngineCore
from lora_serve.engine.plan import StepResult
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo
from lora_serve.worker.sample.seq_slots import SeqSlots

VOCAB_SIZE = 3
FULL = CacheGroup()


def adapter(name, pages=2):
    """Names that start with "medusa" have two heads."""
    return AdapterInfo(name, num_parameters=pages, vocab_size=VOCAB_SIZE)


def hash_tokens(digest, token_ids):
    return zlib.crc32(bytes(list(token_ids)), zlib.crc32(repr(digest).encode()))


def expected_output(request):
    digest = request.adapter and request.adapter.digest
    token_ids = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        token_ids.append(hash_tokens(digest, token_ids) % VOCAB_SIZE)
    return token_ids[len(request.prompt_token_ids) :]


class KV(NamedTuple):
    """What one token leaves in one page."""

    place: tuple
    """Its cache group, and the page's place in the block."""
    previous_hash: int
    hash: int


class SimulatedExecutor:
    def __init__(self, capacity):
        self.capacity = capacity
        self.plans = []
        self.broken = set()
        self._memory = {}
        self._slots = SeqSlots()
        self._results = deque()

    def submit(self, plan):
        plan.validate(self.capacity)
        assert plan.step_id == len(self.plans)
        assert len(plan.input_ids) <= self.capacity.max_num_batched_tokens
        self.plans.append(plan)

        seq_indices = np.arange(len(plan.query_lens)).repeat(plan.query_lens)
        hashes = [self._forward(plan, seq, token) for token, seq in enumerate(seq_indices)]
        for penalised in self._slots.advance(plan):
            token = plan.logits_indices[penalised.logits_row]
            history = penalised.history.tolist()
            assert hash_tokens(self._digest(plan, token), history) == hashes[token]

        token_ids = [
            hashes[token] % VOCAB_SIZE if target < 0 else target
            for token, target in zip(
                plan.logits_indices, plan.target_token_ids.tolist(), strict=True
            )
        ]
        no_tops = [[]] * len(token_ids)
        drafts = [[0, 1] for _ in plan.drafters]
        self._results.append(
            StepResult(token_ids, [0.0] * len(token_ids), no_tops, no_tops, drafts)
        )

    def result(self):
        return self._results.popleft()

    def read_adapter(self, info):
        if info.digest in self.broken:
            raise AdapterError("broken")
        return AdapterSize(info.num_parameters, 2 if info.digest.startswith("medusa") else 0)

    def copy_adapter(self, info, pages, handle):
        self._memory |= dict.fromkeys(pages, (info.digest, pages, handle))

    def drop_adapter(self, handle, host_copy):
        pass

    def _forward(self, plan, seq, token):
        """Read and write one token's KV in every group, and return its hash."""
        position = int(plan.positions[token])
        hashes = set()
        for group_id, group in enumerate(self.capacity.cache_groups):
            start, end = plan.block_table_starts[group_id, seq : seq + 2]
            for page in range(group.pages_per_block):
                pages = plan.block_tables[start + page : end : group.pages_per_block].tolist()
                place = (group_id, page)
                first = max(0, position - group.window + 1) if group.window else 0
                previous = hash_tokens(self._digest(plan, token), []) if first == 0 else None
                for earlier in range(first, position):
                    kv = self._memory[pages[earlier // BLOCK_SIZE]][earlier % BLOCK_SIZE]
                    assert kv.place == place and previous in (None, kv.previous_hash)
                    previous = kv.hash
                own = zlib.crc32(bytes([plan.input_ids[token]]), previous)
                self._write(pages[position // BLOCK_SIZE], position, KV(place, previous, own))
                hashes.add(own)
        (agreed,) = hashes
        return agreed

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
    ):
        self.capacity = Capacity(
            pages, 1, max_model_len, max_num_seqs, max_num_batched_tokens, max_loras, groups
        )
        self.executor = SimulatedExecutor(self.capacity)
        self.pending = PendingTasks()
        self.core = EngineCore(self.executor, self.capacity, self.pending, AnythingMatcher)
        self.scheduler = self.core.scheduler
        self.loader = self.core.adapter_loader
        self.requests = {}
        self.outputs = defaultdict(list)
        self.ended = {}
        """By request id: the finish reason, "aborted", or the name of the error's type."""

    @property
    def stats(self):
        return self.core.snapshot().stats

    def submit(self, prompt, max_tokens=4, info=None, salt="", **params):
        limits = ModelLimits(self.capacity.max_model_len, VOCAB_SIZE, frozenset())
        params = SamplingParams(max_tokens=max_tokens, **params)
        request_id = str(len(self.requests))
        request = admit(prompt, params, info, limits, request_id=request_id, cache_salt=salt)
        self.requests[request_id] = request
        self.core.add_request(request)
        return request_id

    def abort(self, request_id):
        self.core.abort_request(request_id)
        self.ended[request_id] = "aborted"

    def tokens(self, request_id):
        return [token.id for output in self.outputs[request_id] for token in output.tokens]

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

        kv_pages = {
            page for seq in scheduler.running for table in seq.block_tables for page in table
        } - {self.capacity.spare_page}
        adapter_pages = [page for adapter in adapters for page in adapter.pages]
        assert len(kv_pages | set(adapter_pages)) == len(kv_pages) + len(adapter_pages)
        assert allocator.num_held == len(kv_pages) + len(adapter_pages)
        assert allocator.num_held + allocator.num_available == self.capacity.num_pages

        users = Counter(seq.digest for seq in scheduler.running if seq.digest)
        assert users == +Counter({adapter.info.digest: adapter.ref_count for adapter in adapters})
        assert not any(seq.block_tables or seq.adapter for seq in scheduler.waiting)
        assert len(adapters) <= (self.capacity.max_loras or len(adapters))
        assert len(scheduler.running) <= self.capacity.max_num_seqs
