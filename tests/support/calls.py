"""The order in which a rank starts collectives, waits for them, and multiplies matrices."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.utils.pytree import tensors_in

_NAMES = {"allreduce_": "all-reduce", "_allgather_base_": "all-gather", "_reduce_scatter_base_": "reduce-scatter"}
_NAMES |= {"alltoall_base_": "all-to-all", **dict.fromkeys(["mm", "addmm", "addmm_"], "product")}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, name, tensor=None):
        self.calls.append((name, torch._C._current_graph_task_id() != -1, tensor))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if name := _NAMES.get(func.overloadpacket.__name__):
            self.note(name, max(tensors_in(args), key=torch.numel).to("meta"))
        return func(*args, **kwargs or {})


@contextmanager
def recorded_calls():
    """Yields a list of: what was called, whether in a backward pass, and its largest tensor without the values."""
    recorder, wait = _Recorder(), dist.Work.wait
    with pytest.MonkeyPatch.context() as patch, recorder:
        patch.setattr(dist.Work, "wait", lambda *args: (recorder.note("wait"), wait(*args))[1])
        yield recorder.calls
