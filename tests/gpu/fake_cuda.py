"""A fake for CUDA that is as strict about graphs as the real one.

Capture launches no kernel. It notes each launch and torch operation with the very tensors and
Python numbers that it was given. A replay repeats those, and runs none of the model's Python.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_NEEDS_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh", "equal"}


class FakeCuda:
    def __init__(self, spare_bytes=2**22):
        self.graphs = []
        self.replayed = []
        self._spare_bytes = spare_bytes

    def select(self):
        pass

    def copy(self, adapter, pool, pages):
        adapter.write(pool, pages)

    def download(self, tensor):
        return lambda: tensor

    def spare_bytes(self):
        return self._spare_bytes

    def release(self):
        self.graphs.clear()

    def capture(self, work):
        graph = _Recording()
        self.graphs.append(graph)
        note_launch = graph.note_launches(InterpretedFunction.run)
        with patch.object(InterpretedFunction, "run", note_launch), graph:
            result = work()

        def replay():
            self.replayed.append(graph)
            for action in graph.actions:
                action()
            return result

        return replay


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions = []
        self.kernels = []

    def note_launches(self, run):
        def note(kernel, *args, **kwargs):
            self.kernels.append(kernel.fn.__name__)
            self.actions.append(partial(run, kernel, *args, **kwargs))

        return note

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in _NEEDS_THE_HOST, (
            f"{operation} cannot be captured"
        )
        repeat = partial(operation, *args, **kwargs or {})
        result = repeat()
        self.actions.append(partial(_repeat_into, result, repeat))
        return result


def _repeat_into(result, repeat):
    for kept, new in zip(tree_leaves(result), tree_leaves(repeat()), strict=True):
        if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
            kept.copy_(new)
