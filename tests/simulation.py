"""The scheduler with no model: a stand-in shard that remembers what was written to each page.

A token is a hash of all the KV that its row reads, so one wrong, stale or shared page changes the output.
"""

import zlib
from collections import Counter, defaultdict

from lora_serve import SamplingParams
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.engine.cache.adapter_loader import LoadCalls
from lora_serve.engine.capacity import BLOCK_SIZE, Capacity
from lora_serve.engine.plan import StepResult, build_plan
from lora_serve.engine.sched.outputs import apply_result
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.identity import AdapterInfo
from lora_serve.worker.seq_slots import SeqSlots

VOCAB_SIZE = 3


def adapter(name, pages=2):
    """Names that start with "medusa" have two heads."""
    return AdapterInfo(name, num_parameters=pages, vocab_size=VOCAB_SIZE)


def next_token(digest, tokens):
    return zlib.crc32(repr((digest, list(tokens))).encode()) % VOCAB_SIZE


def expected_output(request):
    tokens = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(request.adapter and request.adapter.digest, tokens))
    return tokens[len(request.prompt_token_ids) :]


class Simulation:
    def __init__(
        self, pages=64, max_model_len=128, max_num_seqs=8, max_num_batched_tokens=32, max_loras=None
    ):
        self.capacity = Capacity(
            pages, 1, max_model_len, max_num_seqs, max_num_batched_tokens, max_loras
        )
        self.scheduler = Scheduler(
            self.capacity, LoadCalls(self._read, self._copy, lambda entry, digest: None)
        )
        self.pending, self.broken = [], set()
        self.requests, self.outputs, self.ended = {}, defaultdict(list), {}
        self.memory = {}
        self.slots = SeqSlots()

    def submit(self, prompt, max_tokens=4, info=None, salt="", **params):
        limits = ModelLimits(self.capacity.max_model_len, VOCAB_SIZE, frozenset())
        params = SamplingParams(max_tokens=max_tokens, **params)
        request = admit(
            prompt, params, info, limits, request_id=str(len(self.requests)), cache_salt=salt
        )
        self.requests[request.id] = request
        self.scheduler.add(request)
        return request.id

    def end(self, request_id, how="cancelled"):
        self.scheduler.remove(self.scheduler.sequences[request_id])
        self.ended[request_id] = how

    def tokens(self, request_id):
        return [token.id for output in self.outputs[request_id] for token in output.tokens]

    def step(self, finish_loads=True):
        while finish_loads and self.pending:
            self.pending.pop(0)()
        if chunks := self.scheduler.schedule():
            plan = build_plan(chunks)
            plan.validate(self.capacity.num_pages, self.capacity.max_model_len)
            assert len(plan.input_ids) <= self.capacity.max_num_batched_tokens
            for output in apply_result(self.scheduler, chunks, plan, self._run(plan)):
                self.outputs[output.request_id].append(output)
                if output.is_last:
                    self.ended[output.request_id] = output.finish_reason
        for sequence in self.scheduler.take_rejected():
            self.ended[sequence.request.id] = "rejected"
        self.check_accounts()

    def run(self, limit=5000):
        for _ in range(limit):
            if not self.scheduler.sequences and not self.pending:
                return
            self.step()
        raise AssertionError(f"starved: {list(self.scheduler.sequences)}")

    def check_accounts(self):
        scheduler, residents = self.scheduler, list(self.scheduler.adapter_cache.adapters.values())
        kv_pages = {page for sequence in scheduler.running for page in sequence.block_table}
        adapter_pages = [page for resident in residents for page in resident.pages]
        assert (
            len(kv_pages | set(adapter_pages))
            == len(kv_pages) + len(adapter_pages)
            == scheduler.allocator.num_held
        )
        assert (
            scheduler.allocator.num_held + scheduler.allocator.num_available
            == self.capacity.num_pages
        )
        leases = Counter(sequence.digest for sequence in scheduler.running if sequence.digest)
        assert leases == {
            resident.info.digest: resident.ref_count for resident in residents if resident.ref_count
        }
        assert not any(sequence.block_table or sequence.adapter for sequence in scheduler.waiting)
        assert len(residents) <= (self.capacity.max_loras or len(residents))
        assert len(scheduler.running) <= self.capacity.max_num_seqs

    def _read(self, info):
        def finish():
            footprint = AdapterSize(
                info.num_parameters, 2 if info.digest.startswith("medusa") else 0
            )
            self.scheduler.adapter_loader.on_read(
                info.digest, None if info.digest in self.broken else footprint
            )
            for sequence in list(self.scheduler.waiting):
                if sequence.digest == info.digest and info.digest in self.broken:
                    self.end(sequence.request.id, "broken")

        self.pending.append(finish)

    def _copy(self, resident):
        def finish():
            self.memory |= dict.fromkeys(resident.pages, resident)
            self.scheduler.adapter_loader.on_copied(resident, succeeded=True)

        self.pending.append(finish)

    def _run(self, plan):
        rows = []
        for sequence in range(len(plan.query_start_loc) - 1):
            table = plan.block_tables[
                plan.block_table_starts[sequence] : plan.block_table_starts[sequence + 1]
            ].tolist()
            for row in range(*plan.query_start_loc[sequence : sequence + 2]):
                digest, position = self._digest(plan, row), int(plan.positions[row])
                page = table[position // BLOCK_SIZE]
                if not isinstance(self.memory.get(page), dict):
                    self.memory[page] = {}
                self.memory[page][position % BLOCK_SIZE] = digest, int(plan.input_ids[row])
                rows.append((digest, table, position))
        for adjustment in self.slots.advance(plan):
            _, table, position = rows[plan.logits_indices[adjustment.logit]]
            assert adjustment.history.tolist() == [
                token for _, token in self._stored(table, position)
            ]
        picks = [self._pick(*rows[row]) for row in plan.logits_indices]
        tokens = [
            pick if target < 0 else target
            for pick, target in zip(picks, plan.target_token_ids.tolist(), strict=True)
        ]
        nothing = [[]] * len(tokens)
        return StepResult(
            tokens, [0.0] * len(tokens), nothing, nothing, [[0, 1] for _ in plan.drafters]
        )

    def _digest(self, plan, row):
        if plan.token_lora_indices[row] < 0:
            return None
        entry = plan.adapters[plan.token_lora_indices[row]]
        resident = self.memory[entry.descriptor]
        assert resident.handle == entry and all(
            self.memory[page] is resident for page in resident.pages
        )
        return resident.info.digest

    def _stored(self, table, position):
        return [self.memory[table[at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in range(position + 1)]

    def _pick(self, digest, table, position):
        stored = self._stored(table, position)
        assert {writer for writer, _ in stored} == {digest}
        return next_token(digest, [token for _, token in stored])
