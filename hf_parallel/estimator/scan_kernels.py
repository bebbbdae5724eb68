"""What the GPU kernels of scans cost for one token: those of flash-linear-attention and of mamba-ssm.

Each keeps its inputs and a little more, and its backward pass computes the states again.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

CHUNK = 64  # tokens, where a scan is not told another number
CHUNKED = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention", "mamba2_chunk_scan")  # They pad to one.
_FP32 = 4


class Kernel(NamedTuple):
    like: str  # the argument whose shape and dtype the result has
    flops: int  # of the forward pass
    extra: int  # bytes that it keeps beside its inputs
    states: int  # bytes of the state before each chunk, which live only while it runs
    copies_inputs: bool = False  # and so does not keep the wider tensors that they are views of
    keeps_output: bool = True


def _delta_rule(given: Mapping[str, Any]) -> Kernel:
    (heads, width), keys, itemsize = given["value"].shape[2:], given["key"].shape[3], given["value"].itemsize
    # Five products inside a chunk, and three with the state.
    flops = heads * (2 * CHUNK * (3 * keys + 2 * width) + 6 * keys * width)
    triangles = given["g"].ndim - 2  # Kimi's decay for each channel needs a second.
    extra, states = triangles * heads * CHUNK * itemsize, heads * keys * width * itemsize // CHUNK
    return Kernel("value", flops, extra, states, copies_inputs=True, keeps_output=False)


def _mamba2(given: Mapping[str, Any]) -> Kernel:
    (heads, width), (groups, state) = given["hidden_states"].shape[2:], given["B"].shape[2:]
    chunk = given.get("chunk_size", CHUNK)
    flops = 2 * chunk * (groups * state + heads * width) + 4 * heads * width * state
    return Kernel("hidden_states", flops, heads * _FP32, heads * width * state * _FP32 // chunk)


def _mamba(given: Mapping[str, Any]) -> Kernel:
    return Kernel("hidden_states", 6 * given["A"].numel(), 0, 0)


# By the names of the registry of token mixers. Each takes the call's arguments.
KERNELS: dict[str, Callable[[Mapping[str, Any]], Kernel]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}
