"""Trial compilation of grammars in a sandbox.

llguidance takes minutes over some schemas. It overflows its stack on others, such as a long chain
of `$ref`s, which ends the process.
"""

import asyncio
import hashlib
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from cachetools import LRUCache

from lora_serve.errors import RequestError
from lora_serve.sandbox.process import ForkServer, LimitError, TimeLimitError
from lora_serve.sandbox.sandbox import Job, SandboxSettings, pack, tiers
from lora_serve.tenancy import current_tenant

MAX_COMPILE_SECONDS = 10
MAX_COMPILE_MEMORY_BYTES = 512 << 20
_FIRST_TRY_SECONDS = 0.05
"""An ordinary schema takes 5 ms."""
_STACK_BYTES = 2 << 20
"""Well under any platform's default, so that a grammar that passes here is safe in the engine."""
_MAX_REMEMBERED = 4096
_MAX_PROBLEM_LENGTH = 400

_sandbox = tiers(
    ForkServer("llguidance", __name__),
    SandboxSettings(cpu_seconds=_FIRST_TRY_SECONDS, memory_bytes=MAX_COMPILE_MEMORY_BYTES),
    SandboxSettings(cpu_seconds=1, memory_bytes=MAX_COMPILE_MEMORY_BYTES, num_processes=3),
    SandboxSettings(
        cpu_seconds=MAX_COMPILE_SECONDS, memory_bytes=MAX_COMPILE_MEMORY_BYTES, num_processes=3
    ),
)

_problems: LRUCache[bytes, str] = LRUCache(_MAX_REMEMBERED)
"""What is wrong with each recent grammar, by its digest. Empty for one that compiles."""
_problems_lock = threading.Lock()
_trial_locks: WeakValueDictionary[tuple[int, str, bytes], asyncio.Lock] = WeakValueDictionary()
"""By the event loop's thread, the tenant, whose queue the trial waits in, and the digest."""


def check_grammar(grammar: str, param: str) -> None:
    """Raise a `RequestError` that blames `param` unless the grammar compiles. Blocks.

    If the sandbox fails, the error is another kind, and nothing is remembered.
    """
    digest = _digest(grammar)
    problem = _recall(digest)
    if problem is None:
        try:
            problem = _start_trial(grammar, digest, param).result()
            _remember(digest, problem)
        except LimitError as error:
            problem = _problem_of(digest, error)
    _refuse_if(problem, param)


async def check_grammar_async(grammar: str, param: str) -> None:
    """Do as `check_grammar` does. Requests that bring one new grammar at once share its trial."""
    digest = _digest(grammar)
    key = threading.get_ident(), current_tenant.get(), digest
    trial_lock = _trial_locks.setdefault(key, asyncio.Lock())
    async with trial_lock:
        problem = _recall(digest)
        if problem is None:
            try:
                problem = await _start_trial(grammar, digest, param).wait()
                _remember(digest, problem)
            except LimitError as error:
                problem = _problem_of(digest, error)
    _refuse_if(problem, param)


def _digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode()).digest()


def _start_trial(grammar: str, digest: bytes, param: str) -> Job[str]:
    payload = pack(_find_problem, grammar)
    return _sandbox.submit(Job(payload, owner=digest, subject="compiling it", param=param))


def _problem_of(digest: bytes, error: LimitError) -> str:
    """Word a trial that went past a cap, and remember it if the cap was on time.

    A crash is quick to repeat, and the machine may only have been short of memory.
    """
    if isinstance(error, TimeLimitError):
        _remember(digest, str(error))
    return str(error)


def _recall(digest: bytes) -> str | None:
    with _problems_lock:
        return _problems.get(digest)


def _remember(digest: bytes, problem: str) -> None:
    with _problems_lock:
        _problems[digest] = problem


def _refuse_if(problem: str, param: str) -> None:
    if problem:
        raise RequestError(f"{param} cannot be enforced: {problem}", param)


# The rest runs in a sandbox process.


def _find_problem(grammar: str) -> str:
    """Compile the grammar on a small stack, and return the start of llguidance's complaint."""
    from llguidance import LLMatcher

    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        try:
            problem = thread.submit(LLMatcher.validate_grammar, grammar).result()
        except ValueError as error:
            problem = str(error)
    # `shorten` is slow on a long text, and the complaint may quote the whole grammar.
    return textwrap.shorten(problem[: 4 * _MAX_PROBLEM_LENGTH], _MAX_PROBLEM_LENGTH)
