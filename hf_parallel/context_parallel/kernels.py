"""Attention over one tile, with the log-sum-exp that lets tiles be combined.

Tensors are [rows, heads, positions, head size], and there may be fewer key heads than query heads. `backward` takes
the output and log-sum-exp over all keys, and returns this tile's share of the gradients. The fused kernels are private
operators of torch; this is the only file that names them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from hf_parallel.context_parallel.block_sparse import Tile
from hf_parallel.context_parallel.varlen import VarlenBatch
from hf_parallel.utils.padding import pad
from hf_parallel.utils.rng import seeded

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]
# With their small shared memory, flash attention has no backward pass for head sizes from 193 to 224.
_SMALL_GPUS = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))


@dataclass(frozen=True)
class Kernel:
    scale: float
    causal: bool = False
    mask: Tensor | None = None
    dropout: float = 0.0
    softcap: float | None = None
    seed: int = 0
    blind: Tensor | None = None  # queries whose scores an additive mask has rounded to one value

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        raise NotImplementedError

    def bias(self, query: Tensor) -> Tensor | None:
        if self.mask is None:
            return None
        # The CUDA kernel wants rows that start on 16 elements.
        keys = self.mask.shape[-1]
        bias = query.new_zeros(*self.mask.shape[:-1], keys + -keys % 16)[..., :keys]
        return bias.masked_fill_(~self.mask, -math.inf).expand(-1, query.shape[1], -1, -1)


class CpuFlash(Kernel):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, self.causal, attn_mask=self.bias(query), scale=self.scale
        )

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, lse, 0.0, self.causal, attn_mask=self.bias(query), scale=self.scale
        )


class CudaFlash(Kernel):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, self.causal, scale=self.scale)[:2]

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        lengths = (None, None, query.shape[2], key.shape[2])
        no_dropout_state = torch.zeros(2, dtype=torch.uint64, device=query.device)
        return aten._scaled_dot_product_flash_attention_backward(
            *(grad, query, key, value, out, lse.contiguous(), *lengths),
            *(0.0, self.causal, no_dropout_state, no_dropout_state),
            scale=self.scale,
        )


class Cudnn(Kernel):
    """It plans each shape and layout anew, so all tensors are laid out alike. Its log-sum-exp has 4 dimensions."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *map(Tensor.contiguous, (query, key, value)), None, True, 0.0, self.causal, scale=self.scale
        )
        return out, lse.view(query.shape[:3])

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        no_dropout_state = torch.zeros((), dtype=torch.long, device=query.device)
        return aten._scaled_dot_product_cudnn_attention_backward(
            *map(Tensor.contiguous, (grad, query, key, value, out, lse[..., None])),
            *(no_dropout_state, no_dropout_state, None, None, None, query.shape[2], key.shape[2], 0.0, self.causal),
            scale=self.scale,
        )


@dataclass(frozen=True, kw_only=True)
class CudaVarlen(Kernel):
    """Flash attention over all runs of a varlen batch in one call. Here tensors are [tokens, heads, head size]."""

    varlen: VarlenBatch

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(query, key, value, *self._runs(), False, **self._options())
        return out, lse.T

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        no_dropout_state = torch.zeros(2, dtype=torch.uint64, device=query.device)
        return aten._flash_attention_backward(
            *(grad, query, key, value, out, lse.T.contiguous(), *self._runs(), no_dropout_state, no_dropout_state),
            **self._options(),
        )

    def _runs(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        varlen, (queries, keys) = self.varlen, self.varlen.longest
        # Told of single queries, the kernel would take its path for decoding, which regroups the heads.
        return varlen.query_edges, varlen.key_edges, max(queries, 2), keys, 0.0, varlen.window == (-1, 0)

    def _options(self) -> dict[str, float]:
        left, right = self.varlen.window
        return {"scale": self.scale, "window_size_left": left, "window_size_right": right}


class CudaEfficient(Kernel):
    """Takes masks and fp32, but not grouped heads, and pads its log-sum-exp to 32 positions."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
            *(query, _repeat(key, query), _repeat(value, query), self.bias(query), True, 0.0, self.causal),
            scale=self.scale,
        )
        return out, lse[..., : query.shape[2]]

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        lse = pad(lse, 2, lse.shape[2] + -lse.shape[2] % 32, math.inf).contiguous()
        grad, out = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (grad, out))
        no_dropout_state = torch.zeros((), dtype=torch.long, device="cpu")
        grad_query, grad_key, grad_value, _ = aten._scaled_dot_product_efficient_attention_backward(
            *(grad, query, _repeat(key, query), _repeat(value, query), self.bias(query), out, lse),
            *(no_dropout_state, no_dropout_state, 0.0, [True, True, True, False], self.causal),
            scale=self.scale,
        )
        return grad_query, _fold(grad_key, key), _fold(grad_value, value)


class Unfused(Kernel):
    """Plain fp32 operations, for dropout, soft caps and blind queries. It holds the scores, so keep tiles small."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores, _ = self._scores(query, key)
        lse = scores.logsumexp(-1)
        weights = (scores - lse.nan_to_num(neginf=0.0)[..., None]).exp()
        return (weights * self._kept(weights)) @ _repeat(value, query).float(), lse

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        scores, slope = self._scores(query, key)
        weights = (scores - lse[..., None]).exp()
        grad, kept = grad.float(), self._kept(weights)
        grad_weights = grad @ _repeat(value, query).float().mT * kept
        grad_scores = weights * (grad_weights - (grad * out).sum(-1, keepdim=True)) * slope
        return (
            grad_scores @ _repeat(key, query).float(),
            _fold(grad_scores.mT @ query.float(), key),
            _fold((weights * kept).mT @ grad, value),
        )

    def _scores(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | float]:
        """The masked scores, and their derivative by the product of query and key."""
        scores = query.float() @ _repeat(key, query).float().mT * self.scale
        slope: Tensor | float = self.scale
        if self.softcap is not None:
            squashed = (scores / self.softcap).tanh()
            scores, slope = squashed * self.softcap, (1 - squashed.square()) * self.scale
        if self.blind is not None:
            scores = scores.masked_fill(self.blind, 0)
        visible = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if self.causal else self.mask
        return (scores if visible is None else scores.masked_fill(~visible, -math.inf)), slope

    def _kept(self, weights: Tensor) -> Tensor | float:
        if self.dropout == 0:
            return 1.0
        with seeded(self.seed, weights.device):
            return torch.dropout(torch.ones_like(weights), self.dropout, train=True)


def fused_kernel(query: Tensor, tile: Tile) -> type[Kernel]:
    if query.device.type == "cpu":
        return CpuFlash
    if not query.is_cuda or query.shape[-1] % 8:
        return Unfused
    if tile.masked:
        return CudaEfficient
    if torch_prefers_cudnn(query, tile):
        return Cudnn
    return CudaFlash if has_flash(query) else CudaEfficient


def has_flash(query: Tensor) -> bool:
    size = query.shape[-1]
    if not (query.is_cuda and query.dtype.itemsize == 2 and size % 8 == 0 and size <= 256):
        return False
    capability = torch.cuda.get_device_capability(query.device)
    return capability >= (8, 0) and not (192 < size <= 224 and capability in _SMALL_GPUS)


def torch_prefers_cudnn(query: Tensor, tile: Tile) -> bool:
    """Ask what `scaled_dot_product_attention` would take to train on this tile. `sdpa_kernel` changes the answer."""
    (rows, *lengths), (_, heads, _, size) = tile.shape, query.shape
    queries, keys = (query.new_empty(rows, heads, length, size).requires_grad_() for length in lengths)
    with torch.enable_grad():
        return torch._fused_sdp_choice(queries, keys, keys, is_causal=tile.causal) == SDPBackend.CUDNN_ATTENTION.value


def _repeat(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


def _fold(gradient: Tensor, grouped: Tensor) -> Tensor:
    return gradient.unflatten(1, (grouped.shape[1], -1)).sum(2, dtype=torch.float32)
