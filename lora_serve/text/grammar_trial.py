"""A script that compiles the grammar on its standard input, and prints what is wrong with it.

llguidance overflows its stack on some schemas, such as a long chain of `$ref`s, which ends the process.
"""

import resource
import sys
import threading

from llguidance import LLMatcher

# Well under any platform's default, so that a grammar that passes here is safe in the engine.
_STACK_BYTES = 2 << 20


def _report() -> None:
    problem = LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(problem.encode() or b"ok")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_report).start()
