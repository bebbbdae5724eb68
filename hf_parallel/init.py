"""The functions of `torch.nn.init`, with their signatures, for sharded tensors."""

from hf_parallel.weights.init import (
    constant_,
    empty_like,
    full_like,
    kaiming_normal_,
    kaiming_uniform_,
    normal_,
    ones_,
    ones_like,
    rand_like,
    randn_like,
    trunc_normal_,
    uniform_,
    xavier_normal_,
    xavier_uniform_,
    zeros_,
    zeros_like,
)

__all__ = [
    "constant_",
    "empty_like",
    "full_like",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "ones_like",
    "rand_like",
    "randn_like",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
    "zeros_like",
]
