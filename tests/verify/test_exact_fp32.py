"""The tiny-model check runs with TF32 off, however it was turned on, and leaves it as it was."""

import pytest
import torch

from hf_parallel.verify.ranks import as_a_trial


def precisions():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]


def around_a_trial(setting):
    exec(setting)
    before = precisions()
    with as_a_trial(torch.device("cpu")):
        during = precisions()
    assert "tf32" in before and "tf32" not in during and precisions() == before, (before, during, precisions())


@pytest.mark.parametrize(
    "setting",
    [
        "pass",  # Convolutions take TF32 by default.
        "torch.backends.cuda.matmul.allow_tf32 = True",  # as Accelerate does
        "torch.backends.fp32_precision = 'tf32'",  # as Transformers does
        "torch.backends.cudnn.rnn.fp32_precision = 'ieee'",
    ],
)
def test_no_tf32_in_a_trial(pool, setting):
    (process,) = pool.start_alone(1, around_a_trial, setting)  # These settings cannot all be undone.
    process.join(60)
    assert process.exitcode == 0
