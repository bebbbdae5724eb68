"""TRL's fused head, which gives log-probabilities without keeping logits, on shards of the vocabulary and the tokens.

TRL's kernel runs on each shard of the vocabulary as if that were all. The shards' results are then weighted by the
share of the probability that each holds.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_parallel.distributed.collectives import all_gather, all_gather_scatter_grad, all_reduce_grad
from hf_parallel.distributed.mesh import Axis
from hf_parallel.parallelize.generate import score
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import around_forward, around_own_forward, temporarily
from hf_parallel.utils.precision import autocast_dtype

# The log-probability, entropy, log of the sum of squared probabilities, mean logit, whether the target is the likeliest
# token, and the log-probabilities of other tokens. Each is None unless it was asked for.
PerToken = Sequence[Any]
Kernel = Callable[..., PerToken]
_TOKENS_AT_ONCE = 2048


def attach(model: ParallelModel) -> None:
    """TRL has replaced the model's `forward`, with one that goes round our wrappers if the fused head is asked for."""
    model.wrappers.restore()
    around_own_forward(model.structure.model, partial(_with_our_kernel, model))
    around_forward(model.structure.model, partial(_on_all_ranks, model))
    model.wrappers.note()
    if (
        model.fsdp
    ):  # It notes the dtypes of what is trained in its first pass, in which TRL may have turned adapters off.
        with torch.no_grad():
            score(model, lambda: None)


def _on_all_ranks(model: ParallelModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(forward, *args, **kwargs)
    return score(model, call) if kwargs.get("fused_lm_head") else call()


def _with_our_kernel(model: ParallelModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head"):
        return forward(*args, **kwargs)
    file: Any = sys.modules["trl.trainer.utils"]
    kernel, head = file._ChunkedLogProbFunction.apply, model.whole_head
    # These name a few tokens at each place, of which a shard may have none. Then the head is all-gathered.
    if head and all(kwargs.get(name) is None for name in ("support_ids", "score_ids")):
        kernel = partial(_on_my_vocabulary, kernel, model.mesh.tp, head.sizes)
        forward = partial(head.with_shards, forward)
    if model.context and model.context.is_active:
        kernel = partial(_on_my_tokens, kernel, model.mesh.cp)
    with temporarily(file, "_ChunkedLogProbFunction", SimpleNamespace(apply=kernel)):
        return forward(*args, **kwargs)


def _on_my_tokens(kernel: Kernel, axis: Axis, hidden: Tensor, weight: Tensor, bias: Any, *rest: Any) -> PerToken:
    """Context ranks all have the last hidden states of whole sequences, and each counts a share of the same loss."""
    length = -(-len(hidden) // axis.size)

    def mine(value: Any) -> Any:
        is_per_token = isinstance(value, Tensor)
        return pad(value, 0, length * axis.size).narrow(0, length * axis.rank, length) if is_per_token else value

    def of_all(result: Tensor) -> Tensor:
        return all_gather_scatter_grad(result.float(), axis, 0)[: len(hidden)].to(result.dtype)

    return [None if each is None else of_all(each) for each in kernel(mine(hidden), weight, bias, *map(mine, rest))]


def _on_my_vocabulary(
    kernel: Kernel,
    axis: Axis,
    sizes: Sequence[int],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    *rest: Any,
) -> PerToken:
    hidden, dtype = all_reduce_grad(hidden, axis), autocast_dtype(hidden) or hidden.dtype
    owners = sum((targets >= sum(sizes[:rank]) for rank in range(1, axis.size)), torch.zeros_like(targets))[None]
    rows = (targets - sum(sizes[: axis.rank])) % len(weight)  # In another rank's shard, any row serves.
    log_prob, entropy, squares, mean, is_top, _ = kernel(
        hidden, weight, bias, rows, temperature, chunk_size, softcap, scale, *rest
    )

    # The kernel does not give its normalizer, but that is a token's logit less its log-probability.
    logit = (hidden.to(dtype)[:, None] @ weight[rows].to(dtype)[:, :, None]).flatten()
    logit = (logit if bias is None else logit + bias[rows].to(dtype)).float() * scale
    logit = (logit if softcap is None else softcap * (logit / softcap).tanh()) / temperature
    top = None if is_top is None else _largest_logits(hidden, weight, bias, dtype)
    columns = [logit - log_prob, log_prob, entropy, squares, None if mean is None else mean * len(weight), is_top, top]
    mine = torch.stack([torch.zeros_like(logit) if each is None else each.float() for each in columns])
    normalizers, log_probs, entropies, all_squares, sums, are_top, tops = all_gather(
        mine[:, None], axis, 1, [1] * axis.size
    )
    shares = normalizers.log_softmax(0)
    return (
        (log_probs + shares).gather(0, owners)[0],
        None if entropy is None else (shares.exp() * (entropies - shares)).sum(0),
        None if squares is None else (all_squares + 2 * shares).logsumexp(0).detach(),
        None if mean is None else sums.sum(0).detach() / sum(sizes),
        None if is_top is None else are_top.gather(0, owners)[0].bool() & (tops.argmax(0) == owners[0]),
        None,
    )


@torch.no_grad()
def _largest_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    chunks = hidden.to(dtype).split(_TOKENS_AT_ONCE)
    return torch.cat([functional.linear(chunk, weight, bias).amax(-1) for chunk in chunks])
