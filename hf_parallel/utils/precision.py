"""The dtype in which matrix products run."""

import torch
from torch import Tensor


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def narrowed(tensor: Tensor) -> Tensor:
    """As autocast would give it to a matrix product. Doing that before a collective halves the traffic."""
    dtype = autocast_dtype(tensor)
    return tensor.to(dtype) if dtype and tensor.dtype == torch.float32 else tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` is slow to parse its arguments, even if it then has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
