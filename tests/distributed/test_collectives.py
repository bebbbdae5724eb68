"""The layout of what collectives give, for one row, which needs no copy, and for several."""

import pytest
import torch
import torch.distributed as dist

from hf_parallel.distributed import collectives
from hf_parallel.distributed.mesh import Axis

RANKS = 3


def _check(shape, dim):
    axis, whole = Axis(dist.group.WORLD), torch.arange(float(torch.Size(shape).numel())).view(shape)
    parts = whole.chunk(RANKS, dim)
    mine = parts[axis.rank].clone().requires_grad_()
    gathered = collectives.all_gather_scatter_grad(mine, axis, dim)
    assert torch.equal(gathered, whole)
    gathered.mul_(2).backward(whole)  # A model may change it in place.
    assert torch.equal(mine.grad, 2 * RANKS * mine)
    assert torch.equal(collectives.start_passing_on(parts[axis.rank], axis)(), parts[axis.rank - 1])


@pytest.mark.parametrize(
    ("shape", "dim"), [((1, 6, 4), 1), ((2, 6, 4), -2), ((2, 3, 4), 1), ((6, 4), 0), ((1, 2, 6), -1)]
)
def test_parts_are_joined_summed_and_passed_on_in_order(pool, shape, dim):
    pool.run(RANKS, _check, shape, dim)
