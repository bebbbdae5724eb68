"""Sums of 16-bit gradients, and tensor groups that span nodes."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hf_parallel.data_parallel.fsdp import FullySharded
from hf_parallel.distributed import mesh
from hf_parallel.distributed.buckets import start_all_reduce
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.modeling.structure import ModelStructure

RANKS = 4


def _mesh(**sizes):
    return mesh.Mesh(ParallelDims(**sizes), torch.device("cpu"), timedelta(seconds=60))


def _terms():
    return torch.randn(RANKS, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def _sums():
    size = dist.get_world_size()
    grid, mine = _mesh(dp_shard=size), _terms()[dist.get_rank()]
    gradient = mine.clone()
    start_all_reduce(grid.world, [gradient])()
    layer = nn.Linear(1, len(mine), bias=False, dtype=torch.bfloat16)
    FullySharded(layer, ModelStructure(layer), grid, experts={}).run(
        lambda: layer(torch.ones(1, dtype=torch.bfloat16))
    ).backward(mine)
    return {"all-reduce": gradient, "FSDP": layer.weight.grad.full_tensor().flatten()}


@pytest.mark.parametrize("size", [2, RANKS])
def test_a_sum_of_bf16_gradients_is_rounded_once(pool, size):
    for name, total in pool.run(size, _sums)[0].items():
        assert total.dtype == torch.bfloat16
        assert torch.equal(total, _terms()[:size].float().sum(0).bfloat16()), name


def _warnings_on(nodes, tp_size):
    places = [(count, place) for count in nodes for place in range(count)]
    here, place = places[dist.get_rank()]
    os.environ.update(GROUP_WORLD_SIZE=str(len(nodes)), LOCAL_WORLD_SIZE=str(here), LOCAL_RANK=str(place))
    with mock.patch.object(mesh.logger, "warning") as warning:
        _mesh(pp=RANKS // tp_size, tp=tp_size)
    return warning.call_count


@pytest.mark.parametrize(
    ("nodes", "tp_size", "expected"),
    [([4], 4, [0, 0, 0, 0]), ([2, 2], 2, [0, 0, 0, 0]), ([2, 2], 4, [1, 0, 0, 0]), ([3, 1], 2, [0, 0, 1, 0])],
)
def test_a_tensor_group_that_spans_nodes_warns_once(pool, nodes, tp_size, expected):
    assert pool.run(RANKS, _warnings_on, nodes, tp_size) == expected
