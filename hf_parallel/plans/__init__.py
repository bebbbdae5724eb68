"""How the layers of each model family are split: tensor-parallel styles, and token mixers."""

from hf_parallel.modeling.token_mixers import CausalConvolution, Scan, WholeSequence, register_token_mixer
from hf_parallel.tensor_parallel.attention import Attention
from hf_parallel.tensor_parallel.column_row import FeedForward

__all__ = ["Attention", "CausalConvolution", "FeedForward", "Scan", "WholeSequence", "register_token_mixer"]
