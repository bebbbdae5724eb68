"""Which of torch's operations give the right result on a shard, by the names that `__torch_function__` sees."""

from functools import cache

import torch

SIZES = {"shape", "size", "numel", "nelement", "__len__", "nbytes"}
# Their result has the first argument's values, and any other argument is only a model for it.
CONVERSIONS = {
    *("data", "detach", "clone", "contiguous", "__deepcopy__", "pin_memory"),
    *("to", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "bool"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_READ_NO_VALUES = {
    *("dim", "ndimension", "stride", "element_size", "get_device", "untyped_storage", "__hash__", "detach_"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_pinned", "requires_grad_", "retain_grad", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook", "new_empty", "new_zeros", "new_ones", "new_full"),
    *("new_tensor", "record_stream", "_has_compatible_shallow_copy_type"),
}
_PROPERTIES_WITH_VALUES = {"data", "grad", "T", "mT", "H", "mH", "real"}
_UNTAGGED = {
    "copy",
    "zero",
    "fill",
    "masked_fill",
    "rsub",
    "rdiv",
    "rpow",
    "ipow",
    "invert",
    "and",
    "or",
    "iand",
    "ior",
}


def reads_no_values(name: str, *, is_property: bool) -> bool:
    return name not in _PROPERTIES_WITH_VALUES if is_property else name in _READ_NO_VALUES


@cache
def is_elementwise(name: str, arguments: int) -> bool:
    """Whether each value of the result depends only on the values at the same place."""
    name = name.removeprefix("_foreach_").strip("_")
    operator = getattr(torch.ops.aten, name, None)
    tags = [tag for overload in ("default", "Tensor") for tag in getattr(getattr(operator, overload, None), "tags", ())]
    return torch.Tag.pointwise in tags or name in _UNTAGGED or (name, arguments) == ("where", 3)
