"""The exact way: every rank calls the loss once on the whole global batch, just as one process would."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.engine.by_rows import ByRows
from hf_parallel.engine.checked_loss import Predictor
from hf_parallel.engine.global_batch import joined, parts_of_all_ranks
from hf_parallel.engine.loss_checks import disagreement
from hf_parallel.engine.loss_weights import Inputs, ItemCount
from hf_parallel.engine.passes import Passes
from hf_parallel.engine.rounds import Join
from hf_parallel.engine.weight_reads import WeightWatcher
from hf_parallel.parallelize import running
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.utils.rng import mix


def exact_loss(
    passes: Passes,
    batches: Sequence[Inputs],
    predict: Predictor,
    microbatches: int,
    *,
    seed: int = 0,
    loss_scale: float | None = None,
    share_of_step: float = 1.0,
    join: Join | None = None,
) -> tuple[Tensor | None, Any]:
    """With a `loss_scale`, it runs the backward pass too. Also returns what else `predict` gave.

    Batches that cannot be joined, and a `share_of_step`, are weighted as the stock Trainer weights accumulated ones.
    """
    model, mesh = passes.model, passes.model.mesh
    if model.stages and passes.is_foreign and (hooked := model.hooks.first_in_a_block()):
        raise ValueError(
            f"{hooked} has a forward hook, and a loss of your own might use what it sees, but that "
            "loss must run on every stage. Remove the hook, or use dp_shard_size."
        )
    parts, losses, output = parts_of_all_ranks(batches, model), [], None
    # A stage has room for as many micro-batches as there are stages.
    count = max(len(batches), -(-microbatches // mesh.pp.size))
    by_rows = ByRows(model, count, passes.tolerance)

    def weighted(batch: dict[str, Any], share: float) -> tuple[Tensor | None, Any]:
        watcher = WeightWatcher(model)
        wrapper = partial(watcher.passing_over, by_rows)
        with (
            passes.guarding(),
            running.measuring(model, {}, counts=loss_scale is not None),
            temporarily(model.backbones, "wrapper", wrapper),
            watcher,
        ):
            loss, output = predict(map_tensors(lambda tensor: tensor.to(mesh.device, copy=True), batch), 1.0)
        if loss is None:
            return None, output
        return loss.as_subclass(Tensor).reshape(()) * (1 if isinstance(loss, ItemCount) else share), output

    for number, (batch, size) in enumerate(joined(parts, batches, model, join)):
        with (
            torch.set_grad_enabled(loss_scale is not None),
            model.one_process.shown(),
            temporarily(model.backbones, "wrapper", by_rows),
            running.on_every_rank(model, mix(seed, number), custom_loss=passes.custom_loss) as run,
        ):
            with phase("exact_forward"):
                loss, output = run(partial(weighted, batch, share_of_step * size / len(parts)))
            if loss is None:
                return None, output
            if loss_scale is not None:
                with phase("exact_backward"):
                    (loss * (loss_scale / (mesh.dp.size * mesh.cp.size))).backward()
            losses.append(loss.detach().float())
    total = torch.stack(losses).sum()
    fault = disagreement(total, [mesh.world], passes.tolerance) or by_rows.fault()
    return passes.all_reduce_loss([total / (mesh.world.size / mesh.tp.size)], fault), output
