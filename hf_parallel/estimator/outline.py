"""What is noted of a model before it is sharded, so that one can still plan for it afterwards."""

from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.quantized import quantized_bits
from hf_parallel.modeling.introspection import without_adapters

_LIKENESS = 0.05  # by which the numbers of parameters may differ, as with a small head of the script's own


class ModelOutline:
    """It keeps no weights, and builds nothing until it is asked."""

    def __init__(self, model: Any) -> None:
        inner = next((part for part in without_adapters(model).modules() if isinstance(part, PreTrainedModel)), None)
        self._name, self._kind = type(model).__name__, type(inner)
        self._config = deepcopy(getattr(inner, "config", None))
        self._adapter, self.bits = getattr(model, "active_peft_config", None), quantized_bits(inner)
        self._count = sum(parameter.numel() for parameter in model.parameters())
        named = (model if self._adapter or inner is None else inner).named_parameters()
        self._frozen = {name for name, parameter in named if not parameter.requires_grad}
        floats = (parameter for parameter in model.parameters() if parameter.is_floating_point())
        self._dtype = max(floats, key=lambda weight: weight.numel(), default=torch.empty(0)).dtype

    def build(self) -> Any:
        """An empty model like the one that was noted, or a ValueError."""
        if self._config is None:
            raise ValueError(f"{self._name} is not a model of Transformers.")
        config = deepcopy(self._config)
        vars(config).pop("quantization_config", None)
        with torch.random.fork_rng(devices=[]):
            model = empty_model(config, self._dtype, adapter=deepcopy(self._adapter), kind=self._kind)
        count = sum(parameter.numel() for parameter in model.parameters())
        if self.bits is None and abs(count - self._count) > _LIKENESS * self._count:
            raise ValueError(f"{self._name} has {self._count:,} parameters, but its config gives {count:,}.")
        for name, parameter in model.named_parameters():
            if name in self._frozen:
                parameter.requires_grad_(False)
        return model
