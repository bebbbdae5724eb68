"""Copies between the host and a GPU that make the host wait as seldom as can be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_parallel.utils.pytree import map_tensors, tensors_in


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device, which a copy from memory that is not pinned would."""
    tensor = tensor.contiguous()
    return (tensor.pin_memory() if torch.device(device).type == "cuda" else tensor).to(device, non_blocking=True)


def to_host(values: Any, only: Callable[[Tensor], bool] = lambda tensor: True) -> Any:
    """`values` with the tensors in it on the CPU, for one wait in all."""
    copies = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True) if only(tensor) else tensor, values)
    for device in {tensor.device for tensor in tensors_in(values) if not (tensor.is_cpu or tensor.is_meta)}:
        torch.get_device_module(device).synchronize(device)
    return copies
