"""Tensor-parallel sharding plans: which style applies to which module, for each model family."""

from hf_parallel.tensor_parallel.attention import Attention
from hf_parallel.tensor_parallel.column_row import FeedForward

__all__ = ["Attention", "FeedForward"]
