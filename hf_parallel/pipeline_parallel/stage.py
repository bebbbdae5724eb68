"""A pipeline stage: the model's own `forward`, in which only the stage's blocks are computed.

Every block keeps its place in its list, so per-layer masks stay right. An earlier block returns the results that were
received, and NaN for those that nothing here should need. The pass ends after the stage's last block.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hf_parallel.modeling.introspection import has_users_hook, parameter_slots
from hf_parallel.modeling.router_logits import (
    record_call,
    recorded_hidden_states,
    recorded_router_logits,
    start_recording,
)
from hf_parallel.pipeline_parallel.assignment import StageAssignment
from hf_parallel.pipeline_parallel.layer_proxy import LayerProxies, holding
from hf_parallel.pipeline_parallel.lockstep import Lockstep, NeedsLockstep
from hf_parallel.pipeline_parallel.placeholders import Placeholders
from hf_parallel.pipeline_parallel.stage_io import Shapes
from hf_parallel.pipeline_parallel.tracer import EMBEDDED, Result
from hf_parallel.utils.autograd_graph import derives_from
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.utils.rng import draw, seeded

_INSTEAD = "Use dp_shard_size or tp_size."
_OTHER_SHAPE = "The loss changes the shape of the batch, or a block has one that stages cannot foresee.", _INSTEAD


def _lost_at(user: str) -> NeedsLockstep:
    return NeedsLockstep(
        f"With this batch, {user} needs a weight or an activation that lies on another stage.",
        "Move the stage boundary with pp_partition, or use dp_shard_size or tp_size.",
    )


@dataclass
class _Pass:
    """One micro-batch on one stage."""

    places: range
    shapes: Shapes
    results: dict[Result, Tensor]  # that were received, or that a later stage needs
    forbids_hooks: bool  # The user's loss might read what they keep, but runs on another stage.
    reached: int = 0
    checked: list[Tensor] = field(default_factory=list)  # known not to derive from a NaN of ours


class _EndOfStage(Exception):
    pass


class Stages:
    """Drops the parameters of other ranks, and runs the stages of this one."""

    def __init__(self, model: nn.Module, assignment: StageAssignment, rank: int, device: torch.device) -> None:
        self._model, self.assignment, self._rank, self._device = model, assignment, rank, device
        self._blocks = assignment.flow.blocks
        self.first_trained = 0  # the stages before it need no backward pass
        # Under every name, as the first of a tied weight may lie in a block that this rank drops.
        firsts = {parameter: min(assignment.users[name]) for name, parameter in model.named_parameters()}
        self._first_users = {name: firsts[p] for name, p in model.named_parameters(remove_duplicate=False)}
        self._pass: _Pass | None = None
        self._lockstep: Lockstep | None = None
        self._outside_blocks: list[tuple[int, list[tuple[nn.Module, str]]]] = []  # a holder, and a parameter's places
        self._copies: list[tuple[nn.Module, str, int]] = []  # of this rank's parameters there, which others hold too
        self._fault: ValueError | None = None
        self._records_hidden_states = False
        self._may_lack_weights = False  # of layers outside the blocks, which the dry run may not have run
        self._lost = torch.zeros((), dtype=torch.long, device=device)  # 1 + the place at which a NaN of ours was met
        self._placeholders = Placeholders(model, device)
        self._tower_outputs: dict[nn.Module, Any] = {}
        self._proxies = LayerProxies(self._blocks, self._call)
        self._lists = [self._proxies.lists(places) for places in assignment.stages]

    def holders(self) -> dict[Tensor, tuple[int, ...]]:
        """The pipeline ranks that need each parameter, and each buffer of a block."""
        rank_of, blocks = self.assignment.rank_of, enumerate(self._blocks)
        return {
            **{buffer: (rank_of(place),) for place, block in blocks for buffer in block.module.buffers()},
            **{parameter: self.assignment.holders(name) for name, parameter in self._model.named_parameters()},
        }

    def stages_of_modules(self) -> dict[nn.Module, int]:
        """Of those in the blocks."""
        blocks = enumerate(self._blocks)
        return {module: self.assignment.stage_of(place) for place, block in blocks for module in block.module.modules()}

    def keep_only_mine(self, shapes: Mapping[Tensor, torch.Size]) -> None:
        """`shapes` gives the shape that each parameter's shard would have."""
        holders, seen = self.holders(), self.assignment.flow.users
        unseen = {parameter for name, parameter in self._model.named_parameters() if name not in seen}
        owners = Counter(parameter for _, _, parameter in parameter_slots(self._model))
        copied, names = {}, {module: name for name, module in self._model.named_modules()}
        blocks = (*(block.module for block in self._blocks), *self.assignment.flow.towers)
        in_blocks, outside = {module for block in blocks for module in block.modules()}, defaultdict(list)
        for owner, name, parameter in parameter_slots(self._model):
            if owner not in in_blocks and {*holders[parameter]} != {*self.assignment.ranks}:
                outside[parameter].append((owner, name))
            if owner not in in_blocks and self._rank in holders[parameter] and len(holders[parameter]) > 1:
                copied[parameter] = owner, name, len(holders[parameter])
            if self._rank not in holders[parameter]:
                self._placeholders.drop(owner, name, shapes[parameter])
                if parameter in unseen or owners[parameter] > 1:  # The dry run may have run only its twin.
                    owner.register_forward_pre_hook(partial(self._check_not_needed, names[owner]))
                    self._may_lack_weights |= owner not in in_blocks
        self._outside_blocks = [(holders[parameter][0], places) for parameter, places in outside.items()]
        self._copies = list(copied.values())
        self._proxies.drop_all_but(self._my_places())
        for block in self.assignment.flow.towers:
            around_forward(block, partial(self._run_tower_block, block))
            self._placeholders.skip_dropped_experts(block)
        if self.assignment.flow.text_model:
            around_forward(self.assignment.flow.text_model, self._run_text_model)

    @contextmanager
    def all_modules(self) -> Iterator[None]:
        """In the body the model has every module and parameter, those of other ranks on the meta device."""
        with self._placeholders.as_parameters(), holding(self._proxies.original):
            yield

    def without_proxies(self) -> AbstractContextManager[None]:
        """Around a user's hook, which may look for its block in the model's list."""
        return holding(self._proxies.original)

    def run(
        self, stage: int, function: Callable[[], Any], shapes: Shapes, received: Tensor | None, *, custom_loss: bool
    ) -> Any:
        """Run `function`, which calls the model. Returns what the next stage needs, or on the last its result.

        After a fault that is a placeholder, as the other stages must go on until all can hear of it.
        """
        places, is_last = self.assignment.stages[stage], stage == len(self.assignment.stages) - 1
        results = {} if received is None else shapes.unpack(places.start, received)
        running = _Pass(places, shapes, results, custom_loss and not is_last, checked=list(results.values()))
        is_frozen = stage < self.first_trained
        try:
            with (
                temporarily(self, "_pass", running),
                holding(self._lists[stage]),
                self._placeholders.with_dtypes(),
                torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen),
            ):
                result = function()
                if running.reached < len(self._blocks) or not is_last:
                    self.abort(NeedsLockstep("The loss does not run all of the model's blocks.", _INSTEAD))
                if isinstance(result, Tensor) and derives_from(result, self._placeholders.nan):
                    self.abort(_lost_at("the loss, or a layer before it,"))
                # No graph shows a detached hidden state of an earlier stage, or a weight read without gradients.
                if self._records_hidden_states or (self._may_lack_weights and not torch.is_grad_enabled()):
                    self._check_for_our_nan(running, len(self._blocks), tensors_in(result))
                return result
        except _EndOfStage:
            packed = None if is_last else shapes.pack(places.stop, running.results)
        if packed is not None:
            # The schedule runs a backward pass through a frozen stage too, and this gives it a short one.
            return packed + 0 * received[0] if is_frozen and received is not None else packed
        self._fault = self._fault or NeedsLockstep(*_OTHER_SHAPE)
        nothing = torch.zeros((), device=self._device, requires_grad=True) if received is None else 0 * received.sum()
        return nothing if is_last else nothing.expand(shapes.packed_size(places.stop))

    @property
    def is_in_lockstep(self) -> bool:
        return self._lockstep is not None

    @contextmanager
    def in_lockstep(self, lockstep: Lockstep) -> Iterator[None]:
        """In the body all ranks can call the model, together. Each borrows the weights that lie outside the blocks."""
        with ExitStack() as stack:
            for holder, places in self._outside_blocks:
                weight = lockstep.broadcast(mine := getattr(*places[0]), holder)
                if torch.is_grad_enabled():  # All ranks must have the same graph.
                    is_trained = lockstep.broadcast(mine.requires_grad, holder)
                    weight = weight.detach().requires_grad_(is_trained)
                for owner, name in places:
                    if name in vars(owner):
                        stack.enter_context(temporarily(owner, name, weight))
                        owner._parameters[name] = weight  # A head may ask for the dtype of its first.
                        stack.callback(owner._parameters.pop, name)
            stack.enter_context(holding(self._proxies.lists(self._my_places())))
            stack.enter_context(self._placeholders.with_dtypes())
            stack.enter_context(temporarily(self, "_lockstep", lockstep))
            yield

    @contextmanager
    def sharing_out_gradients(self) -> Iterator[None]:
        """Around a backward pass in lockstep. Each copy of a weight outside the blocks gets the whole gradient."""
        self._scale_gradients_of_copies(1)  # Those of earlier passes were shared out already.
        yield
        self._scale_gradients_of_copies(-1)

    def _scale_gradients_of_copies(self, power: int) -> None:
        for owner, name, copies in self._copies:
            if (gradient := getattr(owner, name).grad) is not None:
                gradient.mul_(copies**power)

    def check_lockstep(self, result: Any) -> None:
        """Other ranks' blocks have no weights even there."""
        if any(derives_from(tensor, self._placeholders.nan) for tensor in tensors_in(result)):
            self._fault = self._fault or ValueError(str(_lost_at("the loss, or a layer before it,")))

    def record_hidden_states(self) -> None:
        """Transformers would look for blocks to record when some are missing."""
        if not self._records_hidden_states:
            with self.all_modules():
                start_recording(self._model)
        self._records_hidden_states = True

    def first_trained_here(self) -> int:
        """The first stage that needs a parameter which this rank trains."""
        places = [self._first_users[name] for name, p in self._model.named_parameters() if p.requires_grad]
        return self.assignment.stage_of(min(places, default=len(self._blocks)))

    def abort(self, fault: ValueError) -> NoReturn:
        if self._pass is None:
            raise fault
        self._fault = self._fault or fault
        raise _EndOfStage

    def take_fault(self) -> ValueError | None:
        fault, self._fault = self._fault, None
        if not fault and (place := int(self._lost)):
            fault = _lost_at(self._blocks[place - 1].name if place <= len(self._blocks) else "the loss")
        self._lost.zero_()
        return fault

    def _my_places(self) -> list[int]:
        return [place for place in range(len(self._blocks)) if self.assignment.rank_of(place) == self._rank]

    def _call(self, place: int, /, *args: Any, **kwargs: Any) -> Any:
        running, block = self._pass, self._blocks[place]
        if running is None:
            return self._run_in_lockstep(place, args, kwargs)
        if place != running.reached:
            self.abort(NeedsLockstep("The loss calls the model more than once for each batch.", _INSTEAD))
        hidden = tensors_in((args, kwargs))[0]
        starts_a_stack = place == 0 or block.stack is not self._blocks[place - 1].stack
        if starts_a_stack and block.takes is not None and hidden.shape != running.shapes.whole(block.takes):
            self.abort(NeedsLockstep(*_OTHER_SHAPE))
        running.reached += 1
        # Each block has its own stream, so that what lies between blocks draws alike on every stage that runs it.
        seed = draw()
        if place < running.places.start:
            record_call(block.module, args, output := self._received(place, running, hidden.dtype))
            return output

        if running.forbids_hooks and any(map(has_users_hook, block.module.modules())):
            cause = f"{block.name} has a forward hook, and a loss of your own might use what it sees, but the loss"
            self.abort(ValueError(f"{cause} runs on another stage. Remove the hook, or use dp_shard_size."))
        self._check_for_our_nan(running, place, tensors_in((args, kwargs)))
        recorded = recorded_router_logits()
        known = len(recorded)
        with seeded(seed, self._device):
            output = block.module(*args, **kwargs)
        running.checked += tensors_in(output)
        for number, tensor in enumerate(tensors_in((output, recorded[known:]))):
            if self.assignment.flow.last_user.get((place, number), 0) >= running.places.stop:
                running.results[place, number] = tensor
        if running.reached == running.places.stop < len(self._blocks):
            raise _EndOfStage
        return output

    def _run_in_lockstep(self, place: int, args: Any, kwargs: Any) -> Any:
        if self._lockstep is None:
            raise ValueError("A part of a model cannot run alone under pp_size. Call the whole model.")
        block, stacks = self._blocks[place], [None, *(block.stack for block in self._blocks), None]
        before, after = stacks[place], stacks[place + 2]
        if before is not block.stack:
            self._lockstep.note_caches((args, kwargs))
        recorded = recorded_hidden_states()
        known = len(recorded)
        with self._own_stream():
            output = self._lockstep.run_block(self.assignment.rank_of(place), block.module, args, kwargs)
        if any(map(has_users_hook, block.module.modules())):  # Only this rank would get that part of their gradient.
            borrowed = [vars(owner)[name] for _, ((owner, name), *_) in self._outside_blocks if name in vars(owner)]
            if Lockstep.has_read(output, [*borrowed, *(getattr(owner, name) for owner, name, _ in self._copies)]):
                self._fault = self._fault or ValueError(str(_lost_at(f"a hook in {block.name}")))
        del recorded[known:]  # Its holder too must record what all ranks have.
        record_call(block.module, args, output)
        if after is not block.stack:
            self._lockstep.align_caches((args, kwargs))
        return output

    def _own_stream(self) -> AbstractContextManager[None]:
        """Only the holder draws for dropout. A draw outside training would change what `generate` samples."""
        return seeded(draw(), self._device) if self._model.training else nullcontext()

    def _received(self, place: int, running: _Pass, dtype: torch.dtype) -> Any:
        block = self._blocks[place]
        wanted = [(place, number) for number in range(len(block.results))]
        results = (
            running.results[result].to(dtype)
            if result in running.results
            else self._placeholders.tensor(running.shapes.of(result), dtype)
            for result in wanted
        )
        output = map_tensors(lambda _: next(results), block.returns)
        recorded_router_logits().extend(results)
        return output

    def _run_text_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running, embedded = self._pass, kwargs.get("inputs_embeds")
        if running and embedded is not None:
            if running.places.start == 0:
                running.results[EMBEDDED] = embedded
            kwargs["inputs_embeds"] = running.results.get(EMBEDDED, embedded).to(embedded.dtype)
        return forward(*args, **kwargs)

    def _run_tower_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only the first stage computes a tower. The others need its shapes, which one call shows."""
        if self._lockstep:
            with self._own_stream():
                return self._lockstep.run_block(self.assignment.ranks[0], forward, args, kwargs)
        seed, hidden = draw(), tensors_in((args, kwargs))[0]
        is_first = self._pass is None or self._pass.places.start == 0
        if not is_first and block in self._tower_outputs:
            known = self._tower_outputs[block]
            return map_tensors(lambda _: self._placeholders.tensor(hidden.shape, hidden.dtype), known)
        with seeded(seed, self._device), torch.set_grad_enabled(is_first and torch.is_grad_enabled()):
            output = forward(*args, **kwargs)
        hollow = map_tensors(lambda tensor: self._placeholders.tensor(tensor.shape, tensor.dtype), output)
        if all(tensor.shape == hidden.shape for tensor in tensors_in(output)):
            self._tower_outputs[block] = hollow
        return output if is_first else hollow

    def _check_for_our_nan(self, running: _Pass, place: int, arguments: list[Tensor]) -> None:
        """A NaN among a block's arguments is one of ours, unless the last activations had overflowed already."""
        new = [x for x in arguments if x.is_floating_point() and not any(x is known for known in running.checked)]
        if new and running.places.start > 0:
            is_lost = torch.stack([tensor.isnan().any() for tensor in new]).any()
            for tensor in [*running.results.values(), *running.checked[-1:]]:
                is_lost = is_lost & tensor.isfinite().all()
            self._lost = self._lost.where((self._lost > 0) | ~is_lost, place + 1)
        running.checked = [tensor for tensor in (*running.checked, *new) if any(tensor is x for x in arguments)]

    def _check_not_needed(self, name: str, module: nn.Module, args: object) -> None:
        """Of another rank's layer that the dry run did not run. A later stage may pass it before its blocks."""
        if self._pass is not None and (self._pass.places.start == 0 or self._pass.reached == len(self._blocks)):
            self.abort(_lost_at(name))
