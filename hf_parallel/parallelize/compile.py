"""`torch.compile` for each block: one graph with its linear layers and collectives, shared by all blocks of a kind.

What we have attached around a block stays outside, as it seeds and keeps state.
"""

import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hf_parallel.modeling.introspection import has_users_hook, is_library_layer
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import around_forward, replace_own_forward, temporarily
from hf_parallel.utils.pytree import map_input
from hf_parallel.utils.rng import default_generators

_COMPILED = "_hf_parallel_compiled"
_MOST_GRAPHS = 64
_DREW = (
    "A block drew random numbers, though it had no dropout when it was compiled, and under tp_size ranks would draw "
    "the same. Set the dropout before training starts, or remove torch_compile."
)
_NOISE = re.compile("^(?!summary|classif).*(drop|jitter|noise)")  # Those two set the dropout of a head.


def compile_blocks(model: ParallelModel, **options: Any) -> None:
    """`options` are those of `torch.compile`."""
    if not model.structure.blocks:
        raise ValueError("torch_compile compiles each block, and this model has no list of blocks. Remove it.")
    sharding, compiled = model.sharding, torch.compile(_call, **options)
    tiled = model.tiles.modules if model.tiles else set()
    if model.tiles:
        if options.get("fullgraph"):
            raise ValueError("Under mlp_tiles, each tile is a graph of its own. Remove fullgraph.")
        # Tiles differ in length, and each must be recomputed by the graph that first ran it.
        options["dynamic"] = True
        model.tiles.call = torch.compile(_call, **options)
    # Kinds of block, training and evaluation, and static and dynamic shapes all count against one limit.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_GRAPHS)
    for block in (block for block in model.structure.blocks if not hasattr(block, _COMPILED)):
        layers = set(block.modules()) - {block}
        # A graph draws its seeds when it starts, so it cannot switch between the common stream and this rank's.
        draws = bool(layers & sharding.reseeding) and _may_draw(block)
        left_out = layers & (sharding.uncompiled | sharding.reseeding if draws else sharding.uncompiled)
        if left_out and options.get("fullgraph"):
            raise ValueError("Under tp_size, dropout and DataParallel layers run between graphs. Remove fullgraph.")
        if model.experts and options.get("fullgraph"):
            raise ValueError("Under ep_size, MoE layers run between graphs, as they wait for counts. Remove fullgraph.")
        mixers = layers.intersection(model.context.mixers if model.context else ()) | layers & sharding.unfused
        if mixers and options.get("fullgraph"):
            raise ValueError("Scans and convolutions that are split run between graphs. Remove fullgraph.")
        reseeds = draws or compiled is _call  # as layers do that are not compiled
        guard = _DrawGuard(model) if layers & sharding.reseeding and not reseeds else None
        for layer in layers:
            if guard and layer in mixers:
                around_forward(layer, guard.run_mixer)
            if layer in left_out | mixers | tiled or (model.experts and layer in model.experts.uncompiled):
                layer.forward = torch.compiler.disable(layer.forward)
            elif isinstance(vars(layer).get("forward"), partial):
                layer.forward = _as_function(layer.forward)
        run = partial(_run, block, compiled)
        run = partial(guard.run_block, run) if guard else run
        replace_own_forward(block, partial(partial, _unless_generating, run))
        setattr(block, _COMPILED, True)


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _unless_generating(run: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Each block has its own place in a cache, and would need graphs of its own."""
    if not torch.is_grad_enabled() and any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    return run(forward, *args, **kwargs)


def _run(block: Any, compiled: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The graph lies inside an activation checkpoint. Traced as a part of it, our layers could keep no state."""
    if not torch.is_grad_enabled():  # Checkpointing marks the first block's input, which would need a graph of its own.
        args, kwargs = map_input(torch.detach, args, kwargs)
    if not (getattr(block, "gradient_checkpointing", False) and block.training and torch.is_grad_enabled()):
        return compiled(forward, *args, **kwargs)
    checkpoint = block._gradient_checkpointing_func

    def around_graph(function: Callable[..., Any], *inputs: Any) -> Any:
        return checkpoint(partial(compiled, function), *inputs)

    with temporarily(block, "_gradient_checkpointing_func", around_graph):
        return forward(*args, **kwargs)


def _as_function(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo knows a layer's `forward` by its code if that is a function, and else by its identity."""
    return wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


class _DrawGuard:
    """Refuses a block whose graphs draw random numbers. A mixer runs between them, and draws its own seeds."""

    def __init__(self, model: ParallelModel) -> None:
        self._refuse, self._generator = model.refuse, default_generators(model.mesh.device)[-1]
        self._state: Tensor | None = None  # which the generator must keep, while a graph runs

    def run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with temporarily(self, "_state", self._generator.get_state()):
            output = forward(*args, **kwargs)
            self._check()
        return output

    def run_mixer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._state is None:  # It is computed again for a checkpoint, or lies inside another.
            return forward(*args, **kwargs)
        self._check()
        self._state = None
        output = forward(*args, **kwargs)
        self._state = self._generator.get_state()
        return output

    def _check(self) -> None:
        if self._state is not None and not torch.equal(self._state, self._generator.get_state()):
            self._refuse(_DREW)


def _may_draw(block: nn.Module) -> bool:
    for layer in block.modules():
        settings = {**getattr(vars(layer).get("config"), "__dict__", {}), **vars(layer)}
        rates = [value for name, value in settings.items() if _NOISE.search(name) and type(value) is float]
        is_unknown = has_users_hook(layer) or not is_library_layer(layer)
        if any(rates) or (isinstance(layer, nn.Dropout) and layer.p) or is_unknown:
            return True
    return False
