"""Attributes that a script or a model has put on a parameter, such as a flag by which an optimizer treats it."""

from typing import Any

from torch import Tensor

_BOOKKEEPING = ("_hf_parallel", "_is_param")  # ours and torch's, which describe one particular tensor


def attributes_of(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if not name.startswith(_BOOKKEEPING)}
