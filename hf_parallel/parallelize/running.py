"""Running a transformed model: what each axis must be told around a forward pass, or around a whole step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.load_balance import shard_length
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.lockstep import Lockstep
from hf_parallel.pipeline_parallel.schedules import Forward, Sizes
from hf_parallel.pipeline_parallel.stage_io import Shapes, extents_of
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.rng import mix, seeded, seeded_everywhere


def run(
    model: ParallelModel,
    function: Callable[[], Any],
    inputs: Mapping[str, Any],
    *,
    is_split: bool,
    most_targets: int | None,
    seed: int,
    custom_loss: bool,
    stage: int,
    received: Tensor | None,
) -> Any:
    """Run `function`, which calls the model on one micro-batch: on `inputs`, or on their shard if `is_split`."""
    mesh, stages = model.mesh, model.stages
    with ExitStack() as stack:
        # Ranks that compute the same share a stream. Styles and blocks part it where activations differ.
        stack.enter_context(seeded(mix(seed, mesh.dp.rank, mesh.cp.rank * is_split), mesh.device))
        stack.enter_context(_in_a_pass(model, inputs if is_split else None, most_targets, custom_loss=custom_loss))
        stack.enter_context(model.accumulator.forward_pass())
        function = _with_whole_head(model, function, custom_loss=custom_loss)
        if stages:
            shapes = shapes_of(model, inputs, is_split=is_split)
            expect_tokens(model, inputs)
            function = partial(stages.run, stage, function, shapes, received, custom_loss=custom_loss)
        return _with_data_ranks(model, function, stock_loss=not custom_loss)


@contextmanager
def on_every_rank(
    model: ParallelModel, seed: int, *, custom_loss: bool
) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Gives a way to run a function whole on all ranks, with one random stream. Its backward pass may follow."""

    def run(function: Callable[[], Any]) -> Any:
        def in_lockstep() -> Any:
            if model.stages:  # It borrows weights that FSDP has only now gathered, and keeps them for the body.
                stack.enter_context(model.stages.in_lockstep(Lockstep(model.mesh.pp, model.mesh.device)))
            with model.accumulator.forward_pass():
                result = _with_whole_head(model, function, custom_loss=custom_loss)()
            if model.stages:
                model.stages.check_lockstep(result)
            return result

        return _with_data_ranks(model, in_lockstep, stock_loss=False)

    with model.stages.sharing_out_gradients() if model.stages and torch.is_grad_enabled() else nullcontext():
        with ExitStack() as stack:
            stack.enter_context(seeded_everywhere(seed, model.mesh.device))
            stack.enter_context(_in_a_pass(model, None, None, custom_loss=custom_loss))
            yield run
        if model.fsdp:
            model.fsdp.reshard()


def measuring(model: ParallelModel, batch: Mapping[str, Any], *, counts: bool) -> AbstractContextManager[None]:
    """Around a forward pass, which `counts` if it trains on real samples."""
    return model.meters.measuring(batch) if model.meters and counts else nullcontext()


@contextmanager
def attending(model: ParallelModel) -> Iterator[None]:
    """Around the forward and backward passes of a step."""
    with model.context.attending() if model.context else nullcontext(), temporarily(model.hooks, "in_step", True):
        yield


def train_pipeline(model: ParallelModel, forward: Forward, sizes: Sizes) -> None:
    """Run all micro-batches of a step through the schedule, forward and backward."""
    assert model.stages is not None and model.pipeline is not None
    model.stages.first_trained = min(model.mesh.pp.all_gather_object(model.stages.first_trained_here()))
    # Putting off the weights' gradients would keep the activations that checkpointing is to save.
    recomputes = any(getattr(module, "gradient_checkpointing", False) for module in model.module.modules())
    with model.fsdp.one_reduction() if model.fsdp else nullcontext():
        if model.stage_reduction:  # It needs a block's gradients when the backward pass leaves the block.
            model.pipeline.train(forward, sizes, split_backward=False, around=model.stage_reduction.backward_of)
        else:
            model.pipeline.train(forward, sizes, split_backward=not (recomputes or model.tiles))


def run_in_lockstep(model: ParallelModel, function: Callable[[], Any]) -> Any:
    """Run `function` whole on every rank of a replica. It may call the model in any way, but not train it."""

    def in_lockstep() -> Any:
        with ExitStack() as stack:
            if model.stages:
                stack.enter_context(torch.no_grad())
                stack.enter_context(model.stages.in_lockstep(Lockstep(model.mesh.pp, model.mesh.device)))
            return model.whole_head.run(function) if model.whole_head else function()

    if model.is_running:
        return function()
    with temporarily(model, "is_running", True):
        if model.fsdp is None:
            return in_lockstep()
        try:
            return model.fsdp.run(in_lockstep)
        finally:
            model.fsdp.reshard()


def expect_tokens(model: ParallelModel, inputs: Mapping[str, Any]) -> None:
    """Before a stage's pass, as only the first stage sees a whole sequence enter the blocks."""
    if model.sequence:
        model.sequence.expect(_context_length(model, extents_of(inputs)["source"]))


def shapes_of(model: ParallelModel, inputs: Mapping[str, Any], *, is_split: bool) -> Shapes:
    """Of what passes between the blocks of a pipeline."""
    assert model.stages is not None
    extents = extents_of(inputs)
    if is_split:
        extents["source"] = _context_length(model, extents["source"])

    def between_blocks(length: int) -> int:
        length = length if is_split else _context_length(model, length)
        return model.sequence.shard_length(length) if model.sequence else length

    return Shapes(model.stages.assignment.flow, extents, between_blocks, model.sharding.heads)


def _with_data_ranks(model: ParallelModel, function: Callable[[], Any], *, stock_loss: bool) -> Any:
    around, towers = None, model.fsdp and model.fsdp.towers
    if model.unreached and not stock_loss:
        around = model.unreached.run
    elif model.unreached and towers:
        around = partial(model.unreached.run, only_if=lambda: towers.any_stood_in)
    if model.fsdp:
        return model.fsdp.run(function, stock_loss=stock_loss, around=around)
    return around(function) if around else function()


@contextmanager
def _in_a_pass(
    model: ParallelModel, whole: Mapping[str, Any] | None, most_targets: int | None, *, custom_loss: bool
) -> Iterator[None]:
    """`whole` is the batch before the collator split it, or None if it did not."""
    with ExitStack() as stack:
        stack.enter_context(temporarily(model, "is_running", True))
        stack.enter_context(temporarily(model.rope, "in_step", True))
        stack.enter_context(temporarily(model.hooks, "in_step", True))
        # A user's loss may look at logits on some ranks only, and those of a split head take all ranks to compute.
        if model.head and not (custom_loss and model.head.is_split):
            stack.enter_context(temporarily(model.head, "is_lazy", True))
            stack.enter_context(temporarily(model.head, "most_targets", most_targets))
        if model.head and model.context and whole is None and not custom_loss:
            stack.enter_context(temporarily(model.head, "repeaters", model.mesh.cp))
        if model.context:
            stack.enter_context(model.context.active(whole))
        yield


def _with_whole_head(model: ParallelModel, function: Callable[[], Any], *, custom_loss: bool) -> Callable[[], Any]:
    if model.whole_head is None:
        return function
    return partial(model.whole_head.lending if custom_loss else model.whole_head.run, function)


def _context_length(model: ParallelModel, length: int) -> int:
    """In lockstep, sequences may be whole."""
    is_split = model.context and (model.context.is_active or not (model.stages and model.stages.is_in_lockstep))
    return shard_length(length, model.mesh.cp.size) if is_split else length
