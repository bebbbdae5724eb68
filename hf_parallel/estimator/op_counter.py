"""A FLOP, activation and traffic counter, and the copy of a model without weights that it runs on."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.modeling.kernels import remove_kernels
from hf_parallel.ops.lazy_logits import LazyLogits
from hf_parallel.utils.pytree import map_tensors, on_meta, tensors_in

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}
_FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def hollow(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor that takes the memory of one value."""
    return torch.ones((), dtype=dtype, device="cpu").expand(tuple(shape))


def hollow_copy(model: nn.Module) -> Any:
    """With hollow parameters, and without GPU kernels, or hooks and methods that lead back to the original."""
    memo: dict[int, Any] = {id(buffer): buffer.detach().to("cpu", copy=True) for buffer in model.buffers()}
    memo |= {id(p): nn.Parameter(hollow(p.shape, p.dtype), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        hooks = (value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, OrderedDict))
        memo |= {id(value): OrderedDict() for value in hooks}
        memo |= {id(vars(module)["forward"]): None} if "forward" in vars(module) else {}
    copied = copy.deepcopy(model, memo)
    for module in copied.modules():
        vars(module).pop("forward", None)
    remove_kernels(copied)
    return copied


class OpCounter(TorchDispatchMode):
    """Adds to `counts`, which the caller may swap. Matrix products are counted, and give zeros."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.not_owned: set[int] = set()  # storages that something else accounts for
        self._saved: dict[int, Tensor] = {}
        self._lent: dict[int, Tensor] = {}  # those that were saved while they were not owned
        # What does not grow with the batch, by storage, with the bytes that it adds to the model's own.
        self._fixed = {storage_of(tensor): (tensor, 0) for tensor in (*model.parameters(), *model.buffers())}

    @contextmanager
    def running(self, autocast: torch.dtype | None, *, as_on_cpu: bool) -> Iterator[None]:
        with (
            torch.enable_grad(),
            torch.autocast("cpu", autocast, enabled=autocast is not None),
            torch.autograd.graph.saved_tensors_hooks(self._save, lambda nothing: nothing),
            nullcontext() if as_on_cpu else _AlwaysFused(),
            self,
        ):
            yield

    def has_saved(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._saved or storage_of(tensor) in self._lent

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if LazyLogits in types:
            return NotImplemented
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given = tensors_in((args, kwargs))
        if func.is_view or name == "_unsafe_view" or not given:
            return func(*args, **kwargs)
        fixed = [tensor for tensor in given if storage_of(tensor) in self._fixed]
        self.counts["operations"] += 1
        if len(fixed) == len(given) and any(tensor.ndim and not any(tensor.stride()) for tensor in fixed):
            options = {name: value for name, value in kwargs.items() if name != "device"}
            return map_tensors(self._like, func(*on_meta(args), **on_meta(options)))

        result: Any
        if name in _PRODUCTS:
            result = self._product(*[tensor for tensor in given if tensor.ndim > 1][-2:])
        elif name == _FUSED_ATTENTION:
            result = self._attention(*args, **kwargs)
        elif name == "embedding":
            result = torch.zeros(*args[1].shape, args[0].shape[1], dtype=args[0].dtype)
        else:
            result = func(*args, **kwargs)
        made = [tensor.nbytes for tensor in tensors_in(result)]
        read = [tensor.nbytes for tensor in given if storage_of(tensor) not in self._fixed]
        self.counts["touched"] += 0 if name in _PRODUCTS else sum(read) + sum(made)
        self.counts["widest"] = max([self.counts["widest"], *made])
        return result

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        flops = 2 * left.numel() * right.shape[-1]
        self.counts["forward"] += flops
        for operand in (left, right):
            kind = "to_weights" if storage_of(operand) in self._fixed else "to_inputs"
            self.counts[kind] += flops * operand.requires_grad
        return torch.zeros(*left.shape[:-1], right.shape[-1], dtype=left.dtype)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, is_causal: bool = False, **_: Any
    ) -> tuple[Tensor, Tensor]:
        rows, heads, length, size = query.shape
        flops = rows * heads * length * key.shape[2] * (size + value.shape[3]) * (1 if is_causal else 2)
        self.counts["forward"] += flops
        # Its backward pass has five products for two, as it computes the scores again.
        self.counts["to_inputs"] += flops * 5 // 2 * any(tensor.requires_grad for tensor in (query, key, value))
        output = torch.zeros(rows, length, heads, value.shape[3], dtype=query.dtype)
        return output.transpose(1, 2), torch.zeros(rows, heads, length)

    def _like(self, sketch: Tensor) -> Tensor:
        tensor = hollow(sketch.shape, sketch.dtype)
        self._fixed[storage_of(tensor)] = tensor, sketch.nbytes
        return tensor

    def _save(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage in self.not_owned:
            self._lent[storage] = tensor.detach()
        elif storage not in self._saved:
            self._saved[storage] = tensor.detach()  # Its address must not be used again.
            if storage in self._fixed:
                self.counts["casts"] += self._fixed[storage][1]
            else:
                self.counts["kept"] += tensor.untyped_storage().nbytes()


class FakeGroup(dist.ProcessGroup):
    """One rank of a group that has no others. It counts what a ring would send."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.counter: OpCounter | None = None

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        return self._count(tensors[0], rounds=2)

    def all_gather_single(self, whole: Tensor, part: Tensor, options: Any = None) -> Any:
        return self._count(whole.zero_(), rounds=1)

    def reduce_scatter_single(self, part: Tensor, whole: Tensor, options: Any = None) -> Any:
        part.zero_()
        return self._count(whole, rounds=1)

    def all_to_all_single(self, arrived: Tensor, leaving: Tensor, *sizes_and_options: Any) -> Any:
        """What leaves comes back, as if the others had routed their tokens alike."""
        assert self.counter is not None
        arrived.copy_(leaving.detach())
        if leaving.is_floating_point():  # and so not the counts that go ahead
            self.counter.counts.update(dispatched=leaving.nbytes, all_to_alls=1)
        return self

    # Their names in earlier releases of torch.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    alltoall_base: Any = all_to_all_single

    def wait(self) -> None:
        """It also stands for the work that it returns."""

    def _count(self, whole: Tensor, rounds: int) -> "FakeGroup":
        assert self.counter is not None
        hops = rounds * (self.size() - 1)
        self.counter.counts.update(sent=hops * whole.nbytes // self.size(), hops=hops)
        return self


class _AlwaysFused(TorchFunctionMode):
    """A GPU has fused attention for dropout, learned biases and narrow values, where a CPU keeps all the scores."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.scaled_dot_product_attention or args[0].ndim != 4:
            return func(*args, **kwargs)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else args[0].dtype
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        output, _ = getattr(torch.ops.aten, _FUSED_ATTENTION)(
            *(tensor.to(dtype) for tensor in args[:3]),
            is_causal=bool(kwargs.get("is_causal")),
            attn_mask=None if mask is None else mask.detach().to(dtype),
        )
        return output


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
