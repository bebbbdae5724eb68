"""`torch.compile` for each block. What we have attached to a block is left out, as it seeds, sends and keeps state."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from hf_parallel.ops.linear import only_accumulates
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import replace_own_forward

_COMPILED = "_hf_parallel_compiled"


def compile_blocks(model: ParallelModel, **options: Any) -> None:
    """`options` are those of `torch.compile`."""
    structure, blocks = model.structure, model.structure.blocks
    with model.weights.all_modules():
        if not blocks:
            raise ValueError("torch_compile compiles each block, and this model has no list of blocks. Remove it.")
        if options.get("fullgraph") and model.config.tp_size * model.config.cp_size > 1:
            raise ValueError("Under tp_size or cp_size a block communicates between graphs. Remove fullgraph.")
        if model.context:
            name = structure.body(structure.stacks[0]).config._attn_implementation
            AttentionInterface.register(name, torch.compiler.disable(AttentionInterface()[name]))
    for block in blocks:
        if not hasattr(block, _COMPILED):
            for layer in list(block.modules())[1:]:
                _leave_out_ours(layer)
            replace_own_forward(block, partial(torch.compile, **options))
            setattr(block, _COMPILED, True)


def _leave_out_ours(layer: nn.Module) -> None:
    if ("forward" in vars(layer) and not only_accumulates(layer)) or type(layer).__module__.startswith("hf_parallel."):
        layer.forward = torch.compiler.disable(layer.forward)
    for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
        for key, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith("hf_parallel."):
                hooks[key] = torch.compiler.disable(hook)
