"""Padding a tensor along one dimension."""

import torch
from torch import Tensor


def pad(tensor: Tensor, dim: int, length: int, value: float = 0) -> Tensor:
    """Extend `tensor` at the end of `dim` to `length`."""
    if tensor.shape[dim] == length:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_full(shape, value)], dim)
