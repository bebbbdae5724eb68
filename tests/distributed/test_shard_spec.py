"""A parameter that two groups shard at once."""

from datetime import timedelta

import torch

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.distributed.shard_spec import Shards, ShardSpec, index

WHOLE = torch.arange(35.0).view(5, 7)
# Rows are uneven. Each rank has two runs of columns, and both have the column 6, as they might a GQA key head.
ROWS = Shards(0, ((range(0, 3),), (range(3, 5),)))
COLUMNS = Shards(1, ((range(0, 2), range(6, 7)), (range(2, 6), range(6, 7))))


def _my_blocks():
    mesh = Mesh(ParallelDims(dp_replicate=2, tp=2), torch.device("cpu"), timedelta(seconds=60))
    spec = ShardSpec(WHOLE.shape, WHOLE.dtype, {"replicate": ROWS, "tp": COLUMNS})
    rows, columns = ([n for span in spec.shards[group].spans[mesh[group].rank] for n in span] for group in spec.shards)
    shard = WHOLE[rows][:, columns]
    assert shard.shape == spec.shard_shape(**mesh.ranks)
    return list(spec.blocks(shard, mesh))


def test_the_primary_blocks_cover_it_once(pool):
    blocks = [block for rank in pool.run(4, _my_blocks) for block in rank]
    primaries, holders = torch.zeros_like(WHOLE), torch.zeros_like(WHOLE)
    for block in blocks:
        assert torch.equal(block.values, WHOLE[index(block.box)])
        primaries[index(block.box)] += block.primary
        holders[index(block.box)] += 1
    assert (primaries == 1).all()
    assert all((holders[index(block.box)] == block.copies).all() for block in blocks)
    assert holders[0].tolist() == [1, 1, 1, 1, 1, 1, 2]
