"""A stage is the model's own `forward`, with stand-ins for the blocks that are not part of it.

Every block keeps its place in the list, so per-layer masks stay right. Stand-ins before the stage return the
activation that was received, and the first one after it ends the pass.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.modules import around_forward, map_input, parameter_slots, temporarily


@dataclass
class _Pass:
    """One micro-batch on one stage."""

    blocks: range
    shape: torch.Size
    received: Tensor | None
    calls: int = 0


class _EndOfStage(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class _StandIn(nn.Module):
    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward
        # Models read plain attributes of their blocks, such as the type of attention.
        vars(self).update({name: value for name, value in vars(block).items() if isinstance(value, str | int | float)})


class Stages:
    """Cuts `model` into stages, and drops the parameters of other ranks' stages.

    `ranges` gives each stage's blocks and `ranks` its pipeline rank. `before` holds the modules that run before the
    first block; all other modules outside the blocks go with the last stage. `enter` turns the input of the first
    block into what passes between blocks.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: nn.ModuleList,
        *,
        before: Sequence[nn.Module],
        ranges: Sequence[range],
        ranks: Sequence[int],
        returns_tuple: bool,
        enter: Callable[[Tensor], Tensor],
        note_fault: Callable[[str], None],
    ) -> None:
        self._model, self._blocks, self._all_blocks = model, blocks, list(blocks)
        self._ranges, self._ranks, self._returns_tuple = ranges, ranks, returns_tuple
        self._enter, self._note_fault = enter, note_fault
        self._dropped: list[tuple[nn.Module, str, nn.Parameter]] = []
        self._pass: _Pass | None = None
        self._stand_ins = [_StandIn(block, self._stand_in_for(place)) for place, block in enumerate(blocks)]
        self._stage_of = {module: 0 for parent in before for module in parent.modules()}
        for stage, places in enumerate(ranges):
            self._stage_of.update({module: stage for place in places for module in blocks[place].modules()})

    def holders(self) -> dict[Tensor, tuple[int, ...]]:
        """The pipeline ranks that need each parameter and buffer: two for an embedding tied to a head elsewhere."""
        ranks: dict[Tensor, set[int]] = {}
        for owner in self._model.modules():
            for tensor in (*owner.parameters(recurse=False), *owner.buffers(recurse=False)):
                ranks.setdefault(tensor, set()).add(self._rank_of(owner))
        return {tensor: tuple(sorted(holders)) for tensor, holders in ranks.items()}

    def keep_only(self, rank: int, shapes: Mapping[Tensor, torch.Size], device: torch.device) -> None:
        """`shapes` gives the shape that each parameter's shard would have."""
        for owner, name, parameter in parameter_slots(self._model):
            if self._rank_of(owner) != rank:
                hollow = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
                self._dropped.append((owner, name, nn.Parameter(hollow, parameter.requires_grad)))
                # Later stages still run the embedding, for its shape. One NaN takes no memory, and shows any other use.
                delattr(owner, name)
                ghost = torch.full((), math.nan, dtype=parameter.dtype, device=device)
                setattr(owner, name, ghost.expand(shapes[parameter]))
                if owner not in self._stage_of:
                    owner.register_forward_pre_hook(self._ran_too_early)
        for place, block in enumerate(self._blocks):
            if self._rank_of(block) != rank:
                self._blocks[place] = self._stand_ins[place]
        around_forward(self._model.base_model, self._count_call)  # type: ignore[arg-type]

    @contextmanager
    def all_modules(self) -> Iterator[None]:
        """In the body the model has every module and parameter, those of other ranks on the meta device."""
        for owner, name, parameter in self._dropped:
            owner._parameters[name] = parameter
        try:
            with self._holding(self._all_blocks):
                yield
        finally:
            for owner, name, _ in self._dropped:
                del owner._parameters[name]

    def run(self, stage: int, function: Callable[[], Any], shape: torch.Size, received: Tensor | None) -> Any:
        """Run `function`, which calls the model: to its end on the last stage, else to the next boundary."""
        mine = self._ranges[stage]
        blocks = [(self._blocks if place in mine else self._stand_ins)[place] for place in range(len(self._blocks))]
        try:
            with temporarily(self, "_pass", _Pass(mine, shape, received)), self._holding(blocks):
                result = function()
        except _EndOfStage as end:
            return end.hidden
        if stage < len(self._ranges) - 1:
            raise RuntimeError(f"The loss was computed without running the blocks of stage {stage}.")
        return result

    @contextmanager
    def _holding(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        with temporarily(self._blocks, "_modules", {str(place): block for place, block in enumerate(blocks)}):
            yield

    def _rank_of(self, module: nn.Module) -> int:
        return self._ranks[self._stage_of.get(module, -1)]

    def _ran_too_early(self, module: nn.Module, args: object) -> None:
        self._note_fault(f"A {type(module).__name__} runs before the blocks, but the pipeline put it after them.")

    def _count_call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._pass is None:
            raise ValueError(
                "This model is cut into pipeline stages, and only the Trainer can run it. "
                "Use `trainer.predict`, or save the model and load it again."
            )
        self._pass.calls += 1
        if self._pass.calls > 1:
            self._note_fault("The loss calls the model more than once for each batch, which a pipeline cannot do.")
        return forward(*args, **kwargs)

    def _stand_in_for(self, place: int) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_input(lambda hidden: self._stand_in(place, hidden), args, kwargs)
            hidden = args[0] if args else kwargs["hidden_states"]
            return (hidden, None) if self._returns_tuple else hidden

        return forward

    def _stand_in(self, place: int, hidden: Tensor) -> Tensor:
        assert self._pass is not None
        if 0 < place < self._pass.blocks.start:
            return hidden
        hidden = self._enter(hidden.detach()) if place == 0 else hidden
        fits = hidden.shape == self._pass.shape
        if not fits:
            self._note_fault("The loss changes the shape of the batch before it calls the model, so stages disagree.")
        if place > 0:
            raise _EndOfStage(hidden if fits else hidden.sum().expand(self._pass.shape))
        assert self._pass.received is not None
        return (self._pass.received if fits else self._pass.received.sum().expand(hidden.shape)).to(hidden.dtype)
