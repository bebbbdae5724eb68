"""The functions of `torch.nn.init`, with their signatures, for sharded tensors."""

from hf_parallel.weights.init import *  # noqa: F403
from hf_parallel.weights.init import __all__ as __all__
