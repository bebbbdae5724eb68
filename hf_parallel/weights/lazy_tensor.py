"""Lazy tensors, whose values have not been read or drawn yet, and can be had shard by shard."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_parallel.distributed.shard_spec import Box, index, whole
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.utils.torch_function import METADATA, function_name

Reader = Callable[[Box], Tensor]
_BOOKKEEPING = {"requires_grad_", "grad", "grad_fn", "is_leaf", "is_meta", "is_sparse", "element_size", "__len__"}
_BOOKKEEPING |= {
    "register_hook",
    "register_post_accumulate_grad_hook",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
}


class LazyTensor(Tensor):
    """Looks like a CPU tensor, and takes no memory. Whatever uses its values turns it into an ordinary one, in place.

    So a script can add LoRA to a lazy model or resize its embeddings, and only what that touches is loaded.
    """

    read: Reader
    seed: int | None = None  # from which its values will be drawn, if they are random
    # While a model is being built: given a function and its arguments, a result that is lazy too, or None.
    postpone: ClassVar[Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None] = None

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, read: Reader) -> "LazyTensor":
        nothing = torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")
        lazy = Tensor._make_subclass(cls, nothing.expand(tuple(shape)))
        lazy.read = read
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        if name == "is_contiguous":
            return True
        if name not in METADATA and name not in _BOOKKEEPING:
            if cls.postpone and (result := cls.postpone(func, args, kwargs)) is not None:
                return result
            map_tensors(realise, (args, kwargs))
        with torch.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return realise(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = memo[id(self)] = LazyTensor.of(self.shape, self.dtype, self.read).requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy


def realise(tensor: Tensor) -> Tensor:
    if isinstance(tensor, LazyTensor):
        values = tensor.read(whole(tensor.shape))
        del tensor.read
        vars(tensor).pop("seed", None)
        tensor.__class__ = nn.Parameter if vars(tensor).pop("_is_param", False) else Tensor  # type: ignore[assignment]
        tensor.data = values.contiguous()
    return tensor


def read(source: Tensor, box: Box) -> Tensor:
    return source.read(box) if isinstance(source, LazyTensor) else source.detach()[index(box)]


def read_whole(source: Tensor) -> Tensor:
    """A lazy tensor stays lazy."""
    return read(source, whole(source.shape))
