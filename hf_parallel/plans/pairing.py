"""Pairing column- and row-parallel siblings as Megatron does, where no all-gather is needed between them.

Layers that are not paired are still sharded, and right: they all-gather their outputs. So any doubt means no.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.modeling.kernels import without_kernels
from hf_parallel.tensor_parallel.attention import Attention
from hf_parallel.tensor_parallel.column_row import ColumnRow, FeedForward
from hf_parallel.tensor_parallel.linear import Linear, linear_obstacle
from hf_parallel.utils.patching import evaluating
from hf_parallel.utils.rng import seeded

HEAD_NORM = "replicated_with_grad_allreduce"  # Transformers' name for a norm that sees a rank's heads
_QKV = ("q_proj", "k_proj", "v_proj")


def pair(owner: nn.Module, roles: Mapping[str, str]) -> ColumnRow | None:
    """`roles` says of children of `owner` that they are "colwise", "rowwise" or `HEAD_NORM`."""
    columns, rows, norms = ([n for n in roles if roles[n] == role] for role in ("colwise", "rowwise", HEAD_NORM))
    weighted = {name.partition(".")[0] for name, _ in owner.named_parameters()}
    if not columns or len(rows) != 1 or not weighted <= {*columns, *rows, *norms}:
        return None
    if any(linear_obstacle(owner.get_submodule(name)) for name in (*columns, *rows)):
        return None
    if _is_usual_attention(owner, columns, rows[0], norms):
        return Attention(_QKV, rows[0], head_norms=norms, reads_config=hasattr(owner, "config"))
    return FeedForward(columns, rows[0]) if not norms and _treats_features_alone(owner, columns, rows[0]) else None


def _is_usual_attention(owner: Any, columns: list[str], row: str, norms: list[str]) -> bool:
    """Only in Transformers' own models do these names tell what `forward` does."""
    if {*columns} != {*_QKV} or not type(owner).__module__.startswith("transformers.models."):
        return False
    size = getattr(owner, "head_dim", None)
    query, key, value = (Linear(getattr(owner, name)).outputs for name in _QKV)
    return (
        isinstance(size, int)
        and query == Linear(getattr(owner, row)).inputs
        and key == value
        and query % key == key % size == 0
        and all(parameter.shape == (size,) for name in norms for parameter in getattr(owner, name).parameters())
        and next(owner.buffers(), None) is None
    )


def _treats_features_alone(owner: nn.Module, column_names: list[str], row_name: str) -> bool:
    """Run `owner` with made-up outputs for its columns: on all features, then on each half. No weight is read."""
    columns, row = [Linear(owner.get_submodule(name)) for name in column_names], Linear(owner.get_submodule(row_name))
    if any(column.outputs != row.inputs or column.inputs != columns[0].inputs for column in columns):
        return False

    def row_input(outputs: Tensor) -> Tensor:
        seen = []

        def look(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], row.outputs)

        for column, output in zip(columns, outputs, strict=True):
            column.layer.forward = lambda hidden, output=output: output.reshape(*hidden.shape[:-1], -1).clone()
        row.layer.forward = look
        owner(torch.zeros(2, 3, columns[0].inputs))
        (hidden,) = seen
        return hidden

    layers = [linear.layer for linear in (*columns, row)]
    if any("forward" in vars(layer) for layer in layers):
        return False
    try:
        with without_kernels(owner), evaluating(owner), torch.no_grad(), seeded(0, torch.device("cpu")):
            outputs = torch.randn(len(columns), 6, row.inputs)
            halves = torch.cat([row_input(half) for half in outputs.tensor_split(2, -1)], -1)
            return torch.allclose(row_input(outputs), halves, atol=1e-5)
    except Exception:  # It takes other arguments, or reshapes its features.
        return False
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
