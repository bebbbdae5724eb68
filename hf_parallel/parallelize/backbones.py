"""The parts of a model that lie between a batch and its loss, and a place to run code around each call of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from hf_parallel.modeling.introspection import arguments_of, is_library_layer
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import tensors_in


class Backbones:
    """A backbone is a Transformers model that holds blocks and computes no loss, so it treats each row alone."""

    def __init__(self, structure: ModelStructure) -> None:
        bodies = dict.fromkeys(filter(None, map(structure.body, structure.stacks)))
        innermost = [body for body in bodies if not any(part in bodies for part in list(body.modules())[1:])]
        self.modules = [body for body in innermost if "labels" not in arguments_of(body)]
        self.inside = {part for backbone in self.modules for part in backbone.modules() if part is not backbone}
        others = (type(part).__module__ for part in self.inside if not is_library_layer(part))
        self.have_own_layers = not all(name.startswith("transformers_modules.") for name in others)  # remote code
        # Takes the module, its `forward` and the arguments. It also goes around the head, and blocks of no backbone.
        self.wrapper: Callable[..., Any] | None = None
        self.on_backward: Callable[[], None] | None = None  # called if one reaches a backbone while this is set
        self.are_differentiated = False  # by the loss itself
        self._head = structure.head
        self._others = [*([] if self.modules else structure.blocks), *filter(None, [structure.head])]

    def attach(self) -> None:
        for module in (*self.modules, *self._others):
            around_forward(module, partial(self._run, module))

    def _run(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = self.wrapper(module, forward, *args, **kwargs) if self.wrapper else forward(*args, **kwargs)
        if self.on_backward and module is not self._head:
            with torch._C.DisableTorchFunction():
                for node in {tensor.grad_fn for tensor in tensors_in(output)[:1] if tensor.grad_fn}:
                    node.register_prehook(self._note_backward)
        return output

    def _note_backward(self, _: object) -> None:
        if self.on_backward:
            self.on_backward()
