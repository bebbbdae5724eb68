"""Keeping a pipeline's stages busy while its ranks run a model in lockstep, without gradients.

Each call of the backbone is split into groups of rows, which follow each other through the stages. All ranks then get
the hidden states of all rows. So the head and the sampling see one batch, and draw what one process would.
"""

import inspect
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.modeling.rows import rows_if_separable, take_rows
from hf_parallel.parallelize import running
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.lockstep import Lockstep
from hf_parallel.utils.pytree import instances_in, map_tensors, tensors_in

_MORE_OUTPUTS = ("output_hidden_states", "output_attentions")
# On a GPU a token of fewer rows takes no less time, as most of it goes to reading the weights.
_LEAST_ROWS_TO_DECODE = 32


def can_be_grouped(model: ParallelModel) -> bool:
    """Experts want equally many calls from all data ranks, and a hook or dynamic RoPE may look at all rows."""
    if model.stages is None or model.experts or model.rope.needed or len(model.structure.main_stacks) != 1:
        return False
    assignment = model.stages.assignment
    crossing = [result for places in assignment.stages for result in assignment.flow.crossing(places.start)]
    is_altered = model.backbones.have_own_layers or model.hooks.are_inside_backbones()
    return not any(model.mesh.pp.all_gather_object(is_altered)) and all(number == 0 for _, number in crossing)


@dataclass
class RowGroups:
    """Runs around each call of a backbone. A cache that it is given stays hollow, and each group has its own."""

    model: ParallelModel
    _caches: dict[int, tuple[Cache, list[Any]]] = field(default_factory=dict)  # by the identity of the hollow one

    def __call__(self, backbone: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        structure = self.model.structure
        if backbone is not structure.body(structure.main_stacks[0]):
            return forward(*args, **kwargs)
        inputs = dict(zip(list(inspect.signature(type(backbone).forward).parameters)[1:], args, strict=False), **kwargs)
        cache = next(iter(instances_in(Cache, inputs)), None)
        # The positions of `generate` mark no packed documents.
        checked = _with_cache(inputs, None) | ({} if cache is None else {"use_cache": False, "position_ids": None})
        rows = rows_if_separable(backbone, checked)
        is_begun = id(cache) in self._caches
        if not (is_begun or (rows and _is_plain(backbone, inputs, cache))):
            return forward(*args, **kwargs)
        caches = self._caches[id(cache)][1] if is_begun else [deepcopy(cache) for _ in range(self._count(rows, cache))]
        output = self._run(forward, inputs, rows, cache, caches) if rows else None
        if output is None and is_begun:
            raise ValueError("Under pp_size this model's next token cannot be computed in groups of rows. Use tp_size.")
        if output is not None and cache is not None:
            self._caches[id(cache)] = cache, caches
        return forward(*args, **kwargs) if output is None else output

    def _count(self, rows: int, cache: Cache | None) -> int:
        mesh = self.model.mesh
        if cache is None:
            return min(rows, 4 * mesh.pp.size)
        return max(1, min(rows // (1 if mesh.device.type == "cpu" else _LEAST_ROWS_TO_DECODE), mesh.pp.size))

    def _run(
        self, forward: Callable[..., Any], inputs: dict[str, Any], rows: int, cache: Any, caches: list[Any]
    ) -> Any:
        """None if the stages did not get the shapes that they expected."""
        model, stages, pipeline = self.model, self.model.stages, self.model.pipeline
        assert stages is not None and pipeline is not None
        groups = [take_rows(inputs, rows, slice(span.start, span.stop)) for span in balanced(rows, len(caches))]
        shapes = [running.shapes_of(model, group, is_split=False) for group in groups]
        lockstep = Lockstep(model.mesh.pp, model.mesh.device)
        lockstep.note_caches(caches)

        def run_stage(stage: int, number: int, received: Tensor | None) -> Any:
            view = copy(caches[number])
            if view is not None:  # Masks are read off the cache, which an earlier stage of this rank has lengthened.
                view.layers = lockstep.layers_as_noted(number, view.layers)
            running.expect_tokens(model, groups[number])
            call = partial(forward, **_with_cache(groups[number], view))
            return stages.run(stage, call, shapes[number], received, custom_loss=False)

        sizes = [[each.packed_size(places.start) for places in stages.assignment.stages] for each in shapes]
        outputs = pipeline.infer(run_stage, sizes)
        if any(model.mesh.model_parallel.all_gather_object(stages.take_fault())):
            return None
        if cache is not None:
            lockstep.align_caches(caches)
            cache.layers = lockstep.hollow_layers(caches[0].layers)
        joined = None
        if model.mesh.pp.rank == pipeline.ranks[-1]:
            parts = [_with_cache(dict(output), DynamicCache()) for output in outputs]  # An empty one marks its place.
            columns = zip(*map(tensors_in, parts), strict=True)
            joined = type(outputs[0]), map_tensors(lambda _: torch.cat(next(columns)), parts[0])
        kind, entries = lockstep.broadcast(joined, pipeline.ranks[-1])
        return kind(**_with_cache(entries, cache))


def _with_cache(entries: dict[str, Any], cache: Cache | None) -> dict[str, Any]:
    """In place of the one that they have, under whichever name."""
    return {name: cache if isinstance(value, Cache) else value for name, value in entries.items()}


def _is_plain(backbone: Any, inputs: dict[str, Any], cache: Any) -> bool:
    """Whether the call starts a sequence, and asks for nothing but the last hidden states."""
    wants_more = any(inputs.get(name) or getattr(backbone.config, name) for name in _MORE_OUTPUTS)
    is_usual = type(cache) is DynamicCache and cache.layers and not cache.offloading
    is_new = cache is None or (is_usual and not cache.get_seq_length())
    returns_dict = inputs.get("return_dict") is not False and backbone.config.return_dict
    return bool(is_new and returns_dict and not wants_more)
