"""What tensor subclasses and modes ask about the function that they intercept."""

from typing import Any

# What a tensor subclass can answer without having its values.
METADATA = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "size", "dim", "numel", "is_floating_point"}


def function_name(func: Any) -> str:
    """The name of the function, method or property that `__torch_function__` was called for."""
    return func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__


def changes_in_place(func: Any) -> bool:
    name = function_name(func)
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
