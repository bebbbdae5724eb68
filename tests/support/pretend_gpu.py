"""Telling, on a CPU rank, which tensors would lie on a GPU, and so where the host would wait or torch would raise.

A tensor is on the host if it was made with no device or with the text "cpu", or only from such tensors. It gets to the
device when it is moved to a `torch.device`. Whatever existed before is on the device.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import hf_parallel
from hf_parallel.ops.lazy_logits import LazyLogits
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import tensors_in
from hf_parallel.utils.torch_compat import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER
from hf_parallel.utils.torch_function import function_name

_PACKAGE, _TORCH = (str(Path(module.__file__).parent) for module in (hf_parallel, torch))
_READS = {
    "item",
    "tolist",
    "numpy",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
    "equal",
    "allclose",
}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_HOST = torch.device("cpu")  # known by its identity
_INDEXING = {"__getitem__", "__setitem__"}
_COLLECTIVES = ("all_reduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single")
_OF_A_GROUP = ("allreduce", ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)
_OBJECT_COLLECTIVES = ("all_gather_object", "broadcast_object_list", "gather_object")


def _on_device(tensor):
    return "_on_host" not in vars(tensor) and not tensor.is_meta


class PretendGpu(TorchFunctionMode):
    """`waits` and `mixed` count by the line of our package that is the cause. What other libraries do is left out."""

    def __init__(self):
        super().__init__()
        self.waits, self.mixed = Counter(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function_name(func)
        if name in ("backward", "grad") and "__get__" not in repr(func):
            with temporarily(torch.autograd, "_engine_run_backward", self._run_backward):
                return func(*args, **kwargs)
        if func is torch.nn.functional.cross_entropy and isinstance(args[0], LazyLogits):
            with self:
                return LazyLogits.__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            given = tensors_in((args, kwargs))
            places = [_on_device(tensor) for tensor in given]
            if name == "is_cpu":
                return not places[0]
            if name == "device" and given and "_on_host" in vars(given[0]) and not given[0].is_meta:
                return _HOST
            target = self._target(name, args, kwargs)
            if self._waits(name, args, kwargs, places, target):
                self.note(self.waits, name)
            is_mixed = any(places) and any(t.ndim and "_on_host" in vars(t) for t in given)
            is_copy = name in ("to", "copy_") or (name == "__setitem__" and not tensors_in(args[1]))
            if is_mixed and not is_copy and not (name in _INDEXING and places[0]):
                self.note(self.mixed, name)
        result = func(*args, **kwargs)
        on_device = any(places) if target is None else target
        if name in ("to", "cpu") and result is args[0] and on_device != places[0]:
            result = result.clone()
        if not on_device:
            for tensor in tensors_in(result):
                vars(tensor)["_on_host"] = True
        return result

    def _run_backward(self, *args, **kwargs):
        with self:  # A mode is off while it handles a call, and this one runs our backward functions.
            return torch.autograd.graph._engine_run_backward(*args, **kwargs)

    def _target(self, name, args, kwargs):
        """Whether the call asks for the device, or None if it names none."""
        asked = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], Tensor):
            return _on_device(args[1])
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            asked = args[1]
        return None if asked is None else not (isinstance(asked, str) or asked is _HOST)

    def _waits(self, name, args, kwargs, places, target):
        if name in ("to", "cpu"):
            return target not in (None, places[0]) and not kwargs.get("non_blocking")
        if name in ("tensor", "as_tensor", "new_tensor"):  # a blocking copy from the host
            return bool(target or name == "new_tensor") and not (places and places[0] and name != "new_tensor")
        if name in _INDEXING:
            return places[0] and any(t.dtype == torch.bool or not _on_device(t) for t in tensors_in(args[1]))
        return any(places) and (name in _READS | _SIZED_BY_VALUES or (name == "where" and len(args) == 1))

    def note(self, counts, what):
        """Blame the nearest caller that is neither torch nor a hook that only passes the call on."""
        frame = sys._getframe(2)
        while frame and (frame.f_code.co_filename.startswith((_TORCH, __file__)) or "__torch_" in frame.f_code.co_name):
            frame = frame.f_back
        if frame and frame.f_code.co_filename.startswith(_PACKAGE):
            counts[f"{what} at {Path(frame.f_code.co_filename).relative_to(_PACKAGE)}:{frame.f_lineno}"] += 1


@contextmanager
def pretend_gpu():
    gpu = PretendGpu()

    def counted(name, function):
        def call(*args, **kwargs):
            gpu.note(gpu.waits, name)
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)

        return call

    def checked(name, function):
        def call(*args, **kwargs):
            if any("_on_host" in vars(tensor) for tensor in tensors_in((args, kwargs))):
                gpu.note(gpu.mixed, name)
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch, gpu:
        for owner, names in [(torch.distributed, _COLLECTIVES), (torch.distributed.ProcessGroup, _OF_A_GROUP)]:
            for name in filter(partial(hasattr, owner), names):  # NCCL takes no tensor on the host.
                patch.setattr(owner, name, checked(name, getattr(owner, name)))
        for owner, name in [(torch.cpu, "synchronize"), *((torch.distributed, name) for name in _OBJECT_COLLECTIVES)]:
            patch.setattr(owner, name, counted(name, getattr(owner, name)))
        yield gpu
