"""What a pipeline rank has in place of the weights and activations of other ranks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_parallel.modeling.experts import is_on_interface
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import on_meta


class Placeholders:
    """One NaN stands for all of them. It takes no memory, and shows in values and in the graph if it is used."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.nan = torch.full((), math.nan, device=device, requires_grad=True)
        self._dtypes = {part: part.dtype for part in model.modules() if isinstance(part, PreTrainedModel)}
        self._dropped: list[tuple[nn.Module, str, nn.Parameter]] = []

    def tensor(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        value = self.nan if dtype.is_floating_point else torch.zeros_like(self.nan)
        return value.to(dtype).expand(shape)

    def drop(self, owner: nn.Module, name: str, shard_shape: torch.Size) -> None:
        """The layer can still run, as later stages need an embedding to, for its shape."""
        parameter = getattr(owner, name)
        self._dropped.append((owner, name, nn.Parameter(on_meta(parameter), parameter.requires_grad)))
        delattr(owner, name)
        placeholder = self.tensor(shard_shape, parameter.dtype)
        # A script adds its hooks on every rank. Here they never run, but torch takes this kind only on a leaf.
        vars(placeholder)["register_post_accumulate_grad_hook"] = placeholder.register_hook
        setattr(owner, name, placeholder)

    def skip_dropped_experts(self, block: nn.Module) -> None:
        """Of a block that runs only for its shapes. A grouped product takes no weight that lacks memory."""
        for experts in filter(is_on_interface, block.modules()):
            if any(owner is experts for owner, _, _ in self._dropped):
                around_forward(experts, lambda _, hidden, *args, **kwargs: self.tensor(hidden.shape, hidden.dtype))

    @contextmanager
    def as_parameters(self) -> Iterator[None]:
        """In the body the dropped parameters are back, on the meta device. Borrowed ones stay as they are."""
        absent = [(owner, name, parameter) for owner, name, parameter in self._dropped if name not in owner._parameters]
        for owner, name, parameter in absent:
            owner._parameters[name] = parameter
        try:
            yield
        finally:
            for owner, name, _ in absent:
                del owner._parameters[name]

    @contextmanager
    def with_dtypes(self) -> Iterator[None]:
        """A part's `dtype` and `device` are those of its first parameter, and on this stage it may have none."""
        parts = (part for part in self._dtypes if "parameters" not in vars(part))  # An outer call has done the others.
        emptied = [part for part in parts if next(nn.Module.named_parameters(part), None) is None]
        for part in emptied:
            part.parameters = partial(iter, [self.tensor(torch.Size(), self._dtypes[part])])
        try:
            yield
        finally:
            for part in emptied:
                del part.parameters
