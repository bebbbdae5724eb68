"""Loading a model without reading its weights.

Transformers' own `from_pretrained` runs, with its key conversions and its report, but the tensors that it takes from
safetensors files are lazy. Each rank later reads just its boxes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.integrations import mxfp4

from hf_parallel.distributed.shard_spec import Box, index, overlap, slabs, whole
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import map_tensors, on_meta
from hf_parallel.utils.torch_function import changes_in_place, function_name
from hf_parallel.weights.lazy_tensor import LazyTensor, Reader, read, realise
from hf_parallel.weights.safetensors_files import SafetensorsFile


def from_pretrained(auto_class: Any, name: str | Path, **kwargs: Any) -> Any:
    if kwargs.get("device_map") is not None:
        raise ValueError("Remove device_map: the Trainer puts each rank's shards on its device.")
    with (
        temporarily(modeling_utils, "safe_open", SafetensorsFile),
        temporarily(LazyTensor, "postpone", _postponed),
        temporarily(mxfp4, "convert_moe_packed_tensors", partial(_dequantized, mxfp4.convert_moe_packed_tensors)),
    ):
        loaded = auto_class.from_pretrained(name, **kwargs)
    for buffer in (loaded[0] if isinstance(loaded, tuple) else loaded).buffers():
        realise(buffer)
    return loaded


def _postponed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lazy result of a step of loading or key conversion."""
    name, first = function_name(func), args[0] if args else None
    if name == "equal":
        return _equal(*args)
    is_changed = changes_in_place(func) or "out" in kwargs
    if is_changed or name == "data" or (isinstance(first, nn.Parameter) and name != "detach"):
        return None
    if isinstance(first, LazyTensor) and name == "to":
        before, sample = first.read, func(torch.empty(0, dtype=first.dtype), *args[1:], **kwargs)
        converted = LazyTensor.of(first.shape, sample.dtype, lambda box: before(box).to(sample.dtype))
        return converted if sample.is_cpu else None
    if isinstance(first, LazyTensor) and (name in ("detach", "contiguous", "clone") or args[-1] is ...):
        return LazyTensor.of(first.shape, first.dtype, first.read)

    try:
        sketch = func(*on_meta(args), **on_meta(kwargs))
    except (RuntimeError, NotImplementedError):  # It needs values.
        return None
    if name in ("cat", "stack"):
        dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % sketch.ndim
        return LazyTensor.of(sketch.shape, sketch.dtype, partial(_read_joined, list(args[0]), dim, name == "stack"))

    if name == "transpose" and isinstance(first, LazyTensor):
        dims = (*args[1:], *kwargs.values())
        return LazyTensor.of(sketch.shape, sketch.dtype, partial(_read_transposed, first.read, *dims))

    def compute(box: Box, number: int | None = None) -> Tensor:
        whole_args, whole_kwargs = map_tensors(lambda tensor: read(tensor, whole(tensor.shape)), (args, kwargs))
        result = func(*whole_args, **whole_kwargs)
        return (result if number is None else result[number])[index(box)]

    if isinstance(sketch, Tensor):
        return LazyTensor.of(sketch.shape, sketch.dtype, compute)
    if isinstance(sketch, tuple) and all(isinstance(part, Tensor) for part in sketch):
        return tuple(LazyTensor.of(part.shape, part.dtype, partial(compute, number=n)) for n, part in enumerate(sketch))
    return None


def _dequantized(unpack: Callable[..., Tensor], blocks: Tensor, scales: Tensor, **options: Any) -> Tensor:
    """gpt-oss's MXFP4 experts, of which a rank then unpacks only its own."""
    if not isinstance(blocks, LazyTensor):
        return unpack(blocks, scales, **options)

    def compute(box: Box) -> Tensor:
        packed = (read(each, (box[0], *whole(each.shape[1:]))) for each in (blocks, scales))
        return unpack(*packed, **options)[:, *index(box[1:])]

    experts, outputs, groups, pairs = blocks.shape
    return LazyTensor.of((experts, groups * pairs * 2, outputs), options["dtype"], compute)


def _read_transposed(source: Reader, one: int, other: int, box: Box) -> Tensor:
    spans = list(box)
    spans[one], spans[other] = box[other], box[one]
    return source(tuple(spans)).transpose(one, other)


def _read_joined(parts: Sequence[Tensor], dim: int, stacked: bool, box: Box) -> Tensor:
    """Read a box of concatenated or stacked tensors, such as experts, from just the parts that it touches."""
    if stacked:
        return torch.stack([read(parts[number], (*box[:dim], *box[dim + 1 :])) for number in box[dim]], dim)
    pieces, start = [], 0
    for part in parts:
        (span,) = overlap((range(box[dim].start - start, box[dim].stop - start),), (range(part.shape[dim]),))
        if span:
            pieces.append(read(part, (*box[:dim], span, *box[dim + 1 :])))
        start += part.shape[dim]
    return torch.cat(pieces, dim)


def _equal(first: Tensor, second: Tensor) -> bool:
    """Transformers compares weights that a file holds twice before it ties them."""
    boxes = slabs(whole(first.shape))
    return first.shape == second.shape and all(torch.equal(read(first, box), read(second, box)) for box in boxes)
