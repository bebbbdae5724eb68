"""Which style applies to which module, for each model family."""

from hf_parallel.tensor.attention import Attention
from hf_parallel.tensor.regions import FeedForward

__all__ = ["Attention", "FeedForward"]
