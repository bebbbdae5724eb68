"""Computing a rank's experts on the tokens that have arrived for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_parallel.expert_parallel.dispatch import Arrivals
from hf_parallel.modeling.experts import takes_every_token
from hf_parallel.modeling.kernels import LIGER, has_portable_experts
from hf_parallel.ops.grouped_linear import grouped_linear
from hf_parallel.utils.patching import packages_behind
from hf_parallel.utils.precision import cast, narrowed

_STOCK = {"transformers", "transformers_modules"}


def run_local(experts: Any, forward: Callable[..., Tensor], first: int, arrivals: Arrivals) -> Tensor:
    """`first` is the number of this rank's first expert. A kernel that the script has chosen does the work itself."""
    rows = arrivals.rows
    check_forward(experts, forward)
    if takes_every_token(experts):
        gate, up = grouped_linear(rows, experts.gate_up_proj, arrivals.runs, is_transposed=True).chunk(2, -1)
        output = grouped_linear(up * experts.act_fn(gate), experts.down_proj, arrivals.runs, is_transposed=True)
    elif _is_ours_to_run(experts, forward):
        output = _as_the_interface_says(experts, first, arrivals)
    else:  # One more row, as not every kernel takes none.
        rows, choices = (torch.cat([each, each.new_zeros(1, *each.shape[1:])]) for each in (rows, arrivals.experts))
        output = forward(rows, choices[:, None], rows.new_ones(len(rows), 1))[:-1]
    return cast(narrowed(output), arrivals.rows.dtype)


def check_forward(experts: Any, forward: Callable[..., Tensor]) -> None:
    """A kernel computes what the stock code does. A script's own `forward` may go by experts' numbers or weights."""
    if not (packages_behind(forward) <= _STOCK | {LIGER} or "_kernel_repo" in vars(experts)):
        raise ValueError(
            f"The `forward` of {type(experts).__name__} was replaced, and under ep_size it would see only this rank's "
            "experts. Use a forward hook, which sees them all, or register an experts_implementation."
        )


def _is_ours_to_run(experts: Any, forward: Callable[..., Tensor]) -> bool:
    is_stock = has_portable_experts(experts.config) and packages_behind(forward) <= _STOCK
    return is_stock or experts.has_post_expert_norm  # That norm goes by the experts' numbers among all.


def _as_the_interface_says(experts: Any, first: int, arrivals: Arrivals) -> Tensor:
    """An implementation for Transformers' experts interface, for rows that are sorted and need no weights."""

    def projected(rows: Tensor, name: str) -> Tensor:
        rows = grouped_linear(rows, getattr(experts, name), arrivals.runs, is_transposed=experts.is_transposed)
        # In the bias's dtype, in which its gradient is then added up.
        return cast(rows + getattr(experts, f"{name}_bias")[arrivals.experts], rows.dtype) if experts.has_bias else rows

    if experts.has_gate:
        rows = projected(experts._apply_gate(projected(arrivals.rows, "gate_up_proj")), "down_proj")
    else:
        rows = projected(experts.act_fn(projected(arrivals.rows, "up_proj")), "down_proj")
    return experts._apply_post_expert_norm(rows, arrivals.experts + first) if experts.has_post_expert_norm else rows
