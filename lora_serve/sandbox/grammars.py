"""Trial compilation of grammars in a sandbox.

llguidance takes minutes over some schemas. It overflows its stack on others, such as a long chain of `$ref`s,
which ends the process.
"""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from lora_serve.errors import RequestError
from lora_serve.sandbox.process import ForkServer, MemoryLimitError, TimeLimitError
from lora_serve.sandbox.sandbox import Job, SandboxSettings, pack, tiers

MAX_COMPILE_SECONDS = 10
MAX_COMPILE_MEMORY_BYTES = 512 << 20
_STACK_BYTES = 2 << 20
"""Well under any platform's default, so that a grammar that passes here is safe in the engine."""
_MAX_REMEMBERED = 4096
_SUBJECT = "compiling it"

_server = ForkServer("llguidance", __name__)
_pool = tiers(
    _server,
    SandboxSettings(
        cpu_seconds=0.05, memory_bytes=MAX_COMPILE_MEMORY_BYTES
    ),  # an ordinary schema takes 5 ms
    SandboxSettings(cpu_seconds=1, memory_bytes=MAX_COMPILE_MEMORY_BYTES, num_processes=3),
    SandboxSettings(
        cpu_seconds=MAX_COMPILE_SECONDS, memory_bytes=MAX_COMPILE_MEMORY_BYTES, num_processes=3
    ),
)

_problems: OrderedDict[bytes, str] = OrderedDict()
"""What is wrong with each recent grammar, by its digest. Empty for one that compiles."""
_problems_lock = threading.Lock()
_trials: WeakValueDictionary[tuple[int, bytes], asyncio.Lock] = WeakValueDictionary()


def check_grammar(grammar: str, param: str) -> None:
    """Raise a `RequestError` that blames `param` unless the grammar compiles. Blocks.

    If the sandbox fails, the error is another kind, and nothing is remembered.
    """
    digest = _digest(grammar)
    problem = _problems.get(digest)
    if problem is None:
        try:
            problem = _remember(digest, _start_trial(grammar, digest, param).result())
        except (TimeLimitError, MemoryLimitError) as error:
            problem = _problem_of(digest, error)
    _refuse_if(problem, param)


async def check_grammar_async(grammar: str, param: str) -> None:
    """As `check_grammar`. Requests that bring the same new grammar at once share one trial."""
    digest = _digest(grammar)
    async with _trials.setdefault((threading.get_ident(), digest), asyncio.Lock()):
        problem = _problems.get(digest)
        if problem is None:
            try:
                problem = _remember(digest, await _start_trial(grammar, digest, param).wait())
            except (TimeLimitError, MemoryLimitError) as error:
                problem = _problem_of(digest, error)
    _refuse_if(problem, param)


def _digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode()).digest()


def _start_trial(grammar: str, digest: bytes, param: str) -> Job[str]:
    return _pool.submit(
        Job(pack(_find_problem, grammar), owner=digest, subject=_SUBJECT, param=param)
    )


def _problem_of(digest: bytes, error: TimeLimitError | MemoryLimitError) -> str:
    """A crash is not remembered: it is quick to repeat, and the machine may have been short of memory."""
    return _remember(digest, str(error)) if isinstance(error, TimeLimitError) else str(error)


def _remember(digest: bytes, problem: str) -> str:
    with _problems_lock:
        _problems[digest] = problem
        if len(_problems) > _MAX_REMEMBERED:
            _problems.popitem(last=False)
    return problem


def _refuse_if(problem: str, param: str) -> None:
    if problem:
        raise RequestError(f"{param} cannot be enforced: {problem}", param)


def _find_problem(grammar: str) -> str:
    """In a worker."""
    from llguidance import LLMatcher

    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        try:
            problem = thread.submit(LLMatcher.validate_grammar, grammar).result()
        except ValueError as error:
            problem = str(error)
    # llguidance follows its reason with a listing of the grammar.
    reason = problem.partition("\n   1 |")[0]
    return " ".join(reason.split())[:400]
