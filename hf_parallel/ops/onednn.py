"""Matrix products over tokens, by the faster of torch's two CPU libraries.

Torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN is from 1.2 (Zen 4) to
2 times (Zen 5) as fast. The choice goes by the processor and not by a timing, so that a run repeats to the bit.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps half a megabyte for each shape that it has seen, so tokens come to it in a few sizes only.
_MOST_TOKENS, _TOKEN_MULTIPLE = 256, 32
_SMALLEST_MATRIX = 2**16  # Below it, the call costs more than it saves.
_ROWS_AT_A_TIME = 2048  # of a sum, so that each term is still in the cache when it is added


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Outside autograd. The result is no view, so an autograd function may return it to be changed in place."""
    if prefers_onednn(weight):
        output = times(inputs.reshape(-1, inputs.shape[-1]), weight.T, bias).view(*inputs.shape[:-1], -1)
    else:
        output = functional.linear(inputs, weight, bias)
    return output if output._base is None else output.detach()


def times(tokens: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`tokens @ matrix + bias`."""
    if not _suits_onednn(tokens, matrix):
        return torch.mm(tokens, matrix) if bias is None else torch.addmm(bias, tokens, matrix)
    if len(tokens) <= _MOST_TOKENS and len(tokens) % _TOKEN_MULTIPLE == 0:
        return _onednn(tokens, matrix, bias)
    result = tokens.new_empty(len(tokens), matrix.shape[1])
    for part, tile in zip(result.split(_MOST_TOKENS), _tiles(tokens), strict=True):
        part.copy_(_onednn(tile, matrix, bias)[: len(part)])
    return result


def sum_of_products(tokens: Sequence[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    total = times(tokens[0], matrices[0])
    for left, matrix in zip(tokens[1:], matrices[1:], strict=True):
        total = total.add_(times(left, matrix)) if _suits_onednn(left, matrix) else total.addmm_(left, matrix)
    return total


def add_outer_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`, where both have a row for each token."""
    if left.dtype != total.dtype:
        total.add_(left.T @ right)
    elif not _suits_onednn(left, total):
        total.addmm_(left.T, right)
    else:
        for left_tile, right_tile in zip(_tiles(left), _tiles(right.contiguous()), strict=True):
            for rows, factor in zip(total.split(_ROWS_AT_A_TIME), left_tile.T.split(_ROWS_AT_A_TIME), strict=True):
                rows.add_(_onednn(factor, right_tile))


def outer_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`."""
    if left.shape[1] * right.shape[1] < _SMALLEST_MATRIX or not _is_onednn_faster(left):
        return torch.mm(left.t(), right)
    total = left.new_zeros(left.shape[1], right.shape[1])
    add_outer_products(total, left, right)
    return total


def spare_tokens(count: int, matrix: Tensor) -> int:
    """How many must be added to `count` tokens for their product with `matrix` to need no padded copy."""
    return -count % _TOKEN_MULTIPLE if count >= _TOKEN_MULTIPLE and prefers_onednn(matrix) else 0


def prefers_onednn(matrix: Tensor) -> bool:
    suits = matrix.numel() >= _SMALLEST_MATRIX and _is_onednn_faster(matrix)
    return suits and (matrix.is_contiguous() or matrix.T.is_contiguous())  # Else its operator is very slow.


def _is_onednn_faster(tensor: Tensor) -> bool:
    suits = tensor.is_cpu and tensor.dtype == torch.float32 and not torch.compiler.is_compiling()
    return suits and _is_mkl_slow() and bool(torch.backends.mkldnn.enabled)


@cache
def _is_mkl_slow() -> bool:
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and "AuthenticAMD" in processors.read_text()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_amd and has_both and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(tokens: Tensor, matrix: Tensor) -> bool:
    needs_derivative = torch.is_grad_enabled()  # which its operator lacks
    return prefers_onednn(matrix) and len(tokens) >= _TOKEN_MULTIPLE and not needs_derivative


def _tiles(tokens: Tensor) -> Iterator[Tensor]:
    for tile in tokens.split(_MOST_TOKENS):
        spare = -len(tile) % _TOKEN_MULTIPLE
        yield functional.pad(tile, (0, 0, 0, spare)) if spare else tile


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
