"""Experts of any width, though grouped matrix products take only rows of whole 16-byte words."""

from dataclasses import replace

import pytest

from tests.data_parallel.test_unused_parameters import assert_near_in_bf16
from tests.support.parity import Case, assert_parity


def _mixtral(width, **options):
    return Case("mixtral", config={"intermediate_size": width, "num_hidden_layers": 2, **options})


def _in_bf16(case):
    return replace(case, prepare=lambda model: model.bfloat16())


@pytest.mark.parametrize(
    ("width", "layout"),
    [(4, "tp=2"), *(pytest.param(*case, marks=pytest.mark.sweep) for case in [(8, "tp=3"), (4, "tp=2,dp_shard=2")])],
)
def test_in_fp32(pool, width, layout):
    assert_parity(pool, _mixtral(width), layout)


@pytest.mark.sweep
def test_a_width_that_one_process_runs_only_expert_by_expert(pool):
    assert_parity(pool, _mixtral(7, experts_implementation="eager"), "tp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("width", [4, 8, 12])
def test_gathered_in_bf16(pool, width):
    """FSDP2 computes what one process does with bf16 weights, which at some widths only the loop over experts takes."""
    theirs = _in_bf16(_mixtral(width, num_experts_per_tok=4, experts_implementation="eager"))
    assert_near_in_bf16(pool, _mixtral(width, num_experts_per_tok=4), "tp=2,dp_shard=2", theirs=theirs)


def test_stored_in_bf16(pool):
    case = _mixtral(8, num_experts_per_tok=4)
    assert_near_in_bf16(pool, case, "tp=2", ours=_in_bf16(case), theirs=_in_bf16(case))
