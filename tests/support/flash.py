"""Torch's variable-length flash operators on the CPU, in plain operations that follow their documented meaning."""

from contextlib import contextmanager

import pytest
import torch

from hf_parallel.context_parallel import ring


def _heads_first(tensor, like):
    return tensor.repeat_interleave(like.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _scores(query, key, runs, *, scale, window_size_left=-1, window_size_right=-1, **unused):
    """[heads, queries, keys], and minus infinity where a query does not see a key."""
    query_edges, key_edges, most_queries, most_keys, dropout, causal = runs[:6]
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert not dropout
    left, right, blocks = window_size_left, 0 if causal else window_size_right, []
    for queries, keys in zip(query_edges.diff().tolist(), key_edges.diff().tolist(), strict=True):
        assert 0 < queries <= most_queries
        assert 0 < keys <= most_keys
        ahead = torch.arange(-keys, 0) - torch.arange(-queries, 0)[:, None]  # The last of each are level.
        blocks.append(((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0)))
    scores = query.transpose(0, 1) @ _heads_first(key, query).mT * scale
    return scores.where(torch.block_diag(*blocks), -torch.inf)


def _forward(query, key, value, *runs, **options):
    scores = _scores(query, key, runs, **options)
    out = scores.softmax(-1) @ _heads_first(value, query)
    return out.transpose(0, 1).contiguous(), scores.logsumexp(-1), *(torch.empty(0) for _ in range(3))


def _backward(grad, query, key, value, out, lse, *runs, **options):
    assert lse.is_contiguous()
    weights, groups = (_scores(query, key, runs, **options) - lse[..., None]).exp(), key.shape[1]
    grad, query, key, value, out = (_heads_first(tensor, query) for tensor in (grad, query, key, value, out))
    scores = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True)) * options["scale"]
    folded = (each.unflatten(0, (groups, -1)).sum(1) for each in (scores.mT @ query, weights.mT @ grad))
    return tuple(each.transpose(0, 1).contiguous() for each in (scores @ key, *folded))


@contextmanager
def flash_on_the_cpu():
    """In the body the ring believes that it has flash attention. Yields the options of each forward call."""
    calls = []

    def forward(*args, **options):
        calls.append(options)
        return _forward(*args, **options)

    with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        patch.setattr(ring, "has_flash", lambda query: True)
        yield calls
