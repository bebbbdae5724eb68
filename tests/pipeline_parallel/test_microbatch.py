import pytest
import torch

from hf_parallel import Batch, NoChunk, gather, scatter
from hf_parallel.pipeline_parallel.partition import Cost, partition

ROWS = torch.arange(10).view(5, 2)


def test_one_tensor_goes_round():
    microbatches = scatter(ROWS, chunks=4)
    assert [len(microbatch.tensor) for microbatch in microbatches] == [2, 1, 1, 1]
    assert torch.equal(gather(microbatches), ROWS)


def test_fewer_microbatches_when_rows_run_out():
    assert len(scatter(ROWS, chunks=9)) == 5


def test_other_values_go_whole_to_every_microbatch_and_come_back_once():
    table = torch.ones(3)
    microbatches = scatter(ROWS, "mode", NoChunk(table), None, chunks=2)
    assert all(
        microbatch[1] == "mode" and microbatch[2] is table and microbatch[3] is None for microbatch in microbatches
    )
    rows, mode, same_table, nothing = gather(microbatches)
    assert torch.equal(rows, ROWS)
    assert (mode, nothing) == ("mode", None)
    assert same_table is table


def test_values_that_differ_come_back_as_a_list():
    assert gather([Batch((ROWS, 1)), Batch((ROWS, 2))])[1] == [1, 2]


def test_gradients_pass_through():
    rows = ROWS.float().requires_grad_()
    gather([microbatch.call(lambda tensor: 3 * tensor) for microbatch in scatter(rows, chunks=2)]).sum().backward()
    assert torch.equal(rows.grad, torch.full_like(rows, 3))


def test_a_batch_can_be_indexed_assigned_iterated_and_called():
    batch = Batch(ROWS)
    assert batch.atomic
    assert len(batch) == 1
    batch[0] = ROWS + 1
    assert torch.equal(batch.tensor, ROWS + 1)

    several = batch.call(lambda tensor: (tensor, 2))
    several[1] = 3
    assert not several.atomic
    assert list(several)[1] == several[-1] == 3
    assert torch.equal(several.call(torch.mul).tensor, 3 * (ROWS + 1))
    several[:] = (ROWS, 4, 5)
    assert several[1:] == (4, 5)
    with pytest.raises(AttributeError, match="several values"):
        _ = several.tensor
    with pytest.raises(IndexError):
        batch[1] = ROWS


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((1, "a"), TypeError, "at least one tensor"),
        ((ROWS, ROWS.to("meta")), ValueError, "one device"),
        ((ROWS, ROWS[:4]), ValueError, "one batch size"),
        ((ROWS, torch.tensor(1)), ValueError, "NoChunk"),
        ((NoChunk(ROWS),), ValueError, "one batch size"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        scatter(*inputs, chunks=2)


def test_no_chunk_takes_only_tensors():
    with pytest.raises(TypeError, match="wraps a tensor"):
        NoChunk([1])


@pytest.mark.parametrize(
    ("costs", "head", "stages", "sizes"),
    [
        ([1] * 30, 8, 2, [19, 11]),
        ([1] * 8, 0, 4, [2, 2, 2, 2]),
        ([1] * 5, 100, 3, [2, 2, 1]),
        ([9, 1, 1, 1], 1, 2, [1, 3]),
    ],
)
def test_stages_are_partitioned_by_cost(costs, head, stages, sizes):
    blocks = [Cost(forward=cost, memory=1e-9 + cost) for cost in (*costs[:-1], costs[-1] + head)]
    assert [len(places) for places in partition(blocks, stages)] == sizes


def test_a_tensor_that_a_call_hands_on_whole_comes_back_once():
    microbatches = scatter(torch.ones(4, 3), NoChunk(torch.ones(5)), chunks=2)
    table, doubled = gather([microbatch.call(lambda rows, table: (table, 2 * rows)) for microbatch in microbatches])
    assert (table.shape, doubled.shape) == ((5,), (4, 3))
