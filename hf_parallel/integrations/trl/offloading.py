"""TRL's `activation_offloading`. Its own hooks keep one pass's state, and would copy the weights that FSDP gathers."""

from typing import Any

import torch
from torch import Tensor, nn

_LEAST_BYTES = 1024


class ToHost(torch.autograd.graph.saved_tensors_hooks):
    """What autograd saves goes to pinned memory, but for weights and small tensors."""

    def __init__(self) -> None:
        stock = torch.autograd.graph.save_on_cpu(pin_memory=True)

        def pack(tensor: Tensor) -> Any:
            is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
            stays = is_weight or type(tensor) is not Tensor or tensor.nbytes < _LEAST_BYTES or 0 in tensor.stride()
            return tensor.detach() if stays else stock.pack_hook(tensor)

        super().__init__(pack, lambda packed: packed if isinstance(packed, Tensor) else stock.unpack_hook(packed))
