"""Small products are left to autograd, and a weight's gradient may come both ways in one step."""

from functools import partial
from unittest import mock

import pytest
from torch.utils.checkpoint import checkpoint

from hf_parallel.ops import linear
from tests.support.parity import Case, assert_parity, run_case


def _with_least_bytes(kind):
    def build(**options):
        with mock.patch.dict(linear.LEAST_BYTES, cpu=6000):
            return kind(**options)

    return build


def _bytes_of_our_products(case, layout, folder):
    with mock.patch.object(linear._Product, "apply", wraps=linear._Product.apply) as apply:
        run_case(case, layout, folder)
    return [call.args[0].nbytes + call.args[1].nbytes for call in apply.call_args_list]


SOME_SMALL = Case(accumulation=2, subclass=_with_least_bytes)


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", ["dp_replicate=2", "tp=2,sequence_parallel=true", "dp_shard=2", "cp=2"])
def test_small_and_large_products_together_equal_one_process(pool, layout):
    assert_parity(pool, SOME_SMALL, layout)


@pytest.mark.parametrize(("layout", "takes_small_ones"), [("dp_replicate=2", False), ("pp=2", True)])
def test_only_a_pipeline_takes_small_products(pool, tmp_path, layout, takes_small_ones):
    for sizes in pool.run(2, _bytes_of_our_products, SOME_SMALL, layout, tmp_path):
        assert (min(sizes) < 6000) == takes_small_ones


def _with_checkpointed_mlps(model):
    for block in model.model.layers:
        block.mlp.forward = partial(checkpoint, block.mlp.forward, use_reentrant=False)
    return model


def test_a_checkpoint_that_begins_between_a_norm_and_its_linear_layer(pool):
    assert_parity(pool, Case(prepare=_with_checkpointed_mlps), "dp_replicate=1")
