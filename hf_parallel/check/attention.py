"""The attention kernels of context parallelism, forward and backward, against the plain formula in float64."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from hf_parallel.check.placement import Placement
from hf_parallel.check.results import Findings, Measurement
from hf_parallel.context_parallel import kernels
from hf_parallel.context_parallel.block_sparse import Tile
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.ring import Ring
from hf_parallel.distributed.mesh import Axis
from hf_parallel.verify.ranks import as_a_trial
from hf_parallel.verify.reference import TOLERANCE, error

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_HEAD_SIZES = (32, 64, 80, 128, 256)
_ROWS, _HEADS = 2, 4
_ROUNDINGS = 4  # In 16 bits a kernel rounds its weights, their gradients and its results.
_SOFTCAP = 5.0
_TILE = Tile(slice(0, _ROWS), slice(0, 128), slice(0, 128))


@dataclass(frozen=True)
class _Subject:
    kernel: type[kernels.Kernel]
    device: str | None
    forms: tuple[str, ...]
    takes: Callable[[Tensor], bool] = lambda query: True


KERNELS = {
    "cpu_flash": _Subject(kernels.CpuFlash, "cpu", ("full", "causal", "masked")),
    "cuda_flash": _Subject(kernels.CudaFlash, "cuda", ("full", "causal"), kernels.has_flash),
    "cudnn": _Subject(kernels.Cudnn, "cuda", ("full", "causal"), partial(kernels.torch_prefers_cudnn, tile=_TILE)),
    "cuda_efficient": _Subject(kernels.CudaEfficient, "cuda", ("full", "causal", "masked")),
    "unfused": _Subject(kernels.Unfused, None, ("full", "causal", "masked", "soft cap")),
}


def kernels_of(placement: Placement) -> list[str]:
    return [name for name, each in KERNELS.items() if each.device in (None, "cuda" if placement.gpus else "cpu")]


def try_kernel(placement: Placement, name: str, precision: str) -> Findings:
    """On one tile. As in a ring, the queries also see other keys, which count in what the backward pass is given."""
    subject, dtype, device = KERNELS[name], DTYPES[precision], placement.device
    if dtype == torch.bfloat16 and not placement.has_bf16:
        return Findings(note="This GPU has no bf16.", is_skipped=True)
    sizes = [n for n in _HEAD_SIZES if subject.takes(torch.empty(_ROWS, _HEADS, 128, n, dtype=dtype, device=device))]
    if not sizes:
        return Findings(note=f"It is not used for {precision} on this device.", is_skipped=True)
    measurements: list[Measurement] = []
    for size, form, key_heads in product(sizes, subject.forms, (_HEADS, _HEADS // 2)):
        # Lengths that fill no kernel's blocks, and on a GPU span several.
        queries = 333 if placement.gpus else 45
        keys = queries if form == "causal" else queries * 2 // 3
        with _trying(f"{form}, head size {size}{', GQA' * (key_heads < _HEADS)}", device) as label:
            grad, query, key, value = _inputs(queries, keys + 20, key_heads, size, dtype)
            visible = torch.ones(_ROWS, 1, queries, keys, dtype=torch.bool)
            if form == "causal":
                visible = visible.tril()
            if form == "masked":
                visible = (torch.rand(visible.shape) < 0.5).index_fill(3, torch.tensor(keys // 2), True)
            scale, softcap = 0.8 / math.sqrt(size), _SOFTCAP if form == "soft cap" else None
            expected, (out, lse) = _tile_in_float64(grad, query, key, value, visible, scale, softcap)

            mask = visible.to(device) if form == "masked" else None
            kernel = subject.kernel(scale, causal=form == "causal", mask=mask, softcap=softcap)
            grad, query, key, value = (tensor.to(device) for tensor in (grad, query, key, value))
            tile = query, key[:, :, :keys], value[:, :, :keys]
            over_all_keys = torch.empty_like(query).copy_(out), lse.to(device, torch.float32)
            actual = *kernel.forward(*tile), *kernel.backward(grad, *tile, *over_all_keys)
            measurements += _compared(label, ("output", "log-sum-exp"), actual, expected, dtype)
    return Findings(measurements, f"head sizes {', '.join(map(str, sizes))}")


def try_ring(placement: Placement, precision: str) -> Findings:
    """Whatever calls the ring makes on this device, varlen ones among them, for masks as batches have them."""
    dtype, device = DTYPES[precision], placement.device
    if dtype == torch.bfloat16 and not placement.has_bf16:
        return Findings(note="This GPU has no bf16.", is_skipped=True)
    length = 640 if placement.gpus else 96
    measurements: list[Measurement] = []
    places, used = torch.arange(length), set()
    zigzag = places[(places < length // 4) | (places >= length - length // 4)]
    for size, (form, (first, real)) in product(_HEAD_SIZES if placement.gpus else (64,), _masks(length).items()):
        # The second pair is a step of a ring of two: one rank's queries, and the other's keys.
        for step, at_queries, at_keys in (("", places, places), (" across ranks", zigzag, places.chunk(4)[1])):
            with _trying(f"{form}{step}, head size {size}", device) as label:
                grad, *inputs = _inputs(len(at_queries), len(at_keys), _HEADS // 2, size, dtype)
                visible = (places >= first[..., None]) & (places <= places[:, None]) & real[:, None]
                leaves = [tensor.double().requires_grad_() for tensor in inputs]
                scores = _scores(leaves[0], leaves[1], visible[:, None, at_queries][..., at_keys], size**-0.5, None)
                out, _ = _attend(scores, leaves[2])
                expected = out, *torch.autograd.grad(out, leaves, grad.double())

                ranges = KeyRanges(first, places.expand(_ROWS, -1) + 1, real)
                ring = Ring(Axis(), [ranges.between(torch.arange(_ROWS), at_queries[None], at_keys[None])])
                leaves, options = [tensor.to(device).requires_grad_() for tensor in inputs], kernels.Kernel(size**-0.5)
                out = ring.attend(leaves, options, None)
                actual = out, *torch.autograd.grad(out, leaves, grad.to(device))
                measurements += _compared(label, ("output",), actual, expected, dtype)
                used |= {type(kernel).__name__ for kernel, *_ in ring.kernels(0, leaves[0], options)}
    return Findings(measurements, f"by {', '.join(sorted(used))}")


def _masks(length: int) -> dict[str, tuple[Tensor, Tensor]]:
    """The first key that each query sees, and which tokens are not padding. All are causal."""
    places = torch.arange(length).expand(_ROWS, -1)
    start, real = torch.zeros_like(places), torch.ones_like(places, dtype=torch.bool)
    edges = (torch.tensor([[0.1, 0.3, 0.8], [0.4, 0.4, 0.9]]) * length).long()
    edges[1, 1] += 1  # a document of one token
    return {
        "causal": (start, real),
        "packed documents": (start.scatter(1, edges, edges).cummax(1).values, real),
        "sliding window": ((places - length * 2 // 5).clamp(min=0), real),
        "padding": (start, torch.stack([places[0] < length * 7 // 8, places[1] >= length // 3])),
    }


@contextmanager
def _trying(label: str, device: torch.device) -> Iterator[str]:
    print(label)  # The log is all that a crash leaves.
    try:
        with as_a_trial(device):
            yield label
    except Exception as failure:
        failure.add_note(f"({label})")
        raise


def _inputs(queries: int, keys: int, key_heads: int, size: int, dtype: torch.dtype) -> list[Tensor]:
    """The output's gradient, queries, keys and values, with the strides that a model's projections give."""
    shapes = 2 * [(queries, _HEADS)] + 2 * [(keys, key_heads)]
    return [torch.randn(_ROWS, *shape, size).to(dtype).transpose(1, 2) for shape in shapes]


def _tile_in_float64(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, softcap: float | None
) -> tuple[list[Tensor], list[Tensor]]:
    """What a kernel should give for the keys that `visible` covers; and the output and log-sum-exp over all keys."""
    keys = visible.shape[-1]
    query, key, value = (tensor.double() for tensor in (query, key, value))
    tile = [tensor.detach().requires_grad_() for tensor in (query, key[:, :, :keys], value[:, :, :keys])]
    here = _scores(tile[0], tile[1], visible, scale, softcap)
    elsewhere = _scores(query, key[:, :, keys:], torch.tensor(True), scale, softcap)
    out, lse = _attend(torch.cat([here, elsewhere], -1), torch.cat([tile[2], value[:, :, keys:]], 2))
    return [*_attend(here, tile[2]), *torch.autograd.grad(out, tile, grad.double())], [out.detach(), lse.detach()]


def _scores(query: Tensor, key: Tensor, visible: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = query @ key.repeat_interleave(_HEADS // key.shape[1], 1).mT * scale
    return (softcap * (scores / softcap).tanh() if softcap else scores).where(visible, -math.inf)


def _attend(scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A query that sees nothing gets zeros."""
    sees = scores.isfinite().any(-1, keepdim=True)
    weights = scores.where(sees, 0).softmax(-1) * sees
    return weights @ value.repeat_interleave(_HEADS // value.shape[1], 1), scores.logsumexp(-1)


def _compared(
    label: str, results: Sequence[str], actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype
) -> Iterator[Measurement]:
    """Relative to the largest value. An error in the log-sum-exp is a relative one of the weights already."""
    bound = max(TOLERANCE, _ROUNDINGS * torch.finfo(dtype).eps)
    names = *results, "query gradient", "key gradient", "value gradient"
    for name, ours, plain in zip(names, actual, expected, strict=True):
        ours, plain = ours.detach().cpu(), plain.detach()
        scale = 1 if name == "log-sum-exp" else float(plain.abs().max())
        size = error(ours, plain, scale) if ours.shape == plain.shape else math.inf
        yield Measurement(f"{name} ({label})", size, bound)
