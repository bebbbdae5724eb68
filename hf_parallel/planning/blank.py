"""A model to plan for, made from a config with no memory for its weights."""

from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn

from hf_parallel.modules import parameter_slots
from hf_parallel.planning.meter import hollow
from hf_parallel.weights.from_config import from_config

# Some types have several heads. The first here is the one that they are pretrained with.
_TASKS = ("Seq2SeqLM", "SpeechSeq2Seq", "MaskedLM", "CausalLM", "ImageTextToText", "ImageClassification")


def blank_model(config: Any, dtype: torch.dtype, *, lora_rank: int | None = None, trusted: bool = False) -> Any:
    """`trusted` lets the code that comes with a model run."""
    if lora_rank and not find_spec("peft"):
        raise ValueError("LoRA needs PEFT: pip install peft")
    kind = _class_of(config, trusted)
    options = {"trust_remote_code": trusted} if hasattr(kind, "from_config") else {}
    try:
        model = from_config(kind, config, 0, dtype=dtype, **options)
    except Exception as error:  # The model's own code may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot build a {config.model_type!r} model from its config: {cause}") from error
    return _with_lora(model, lora_rank) if lora_rank else model


def _class_of(config: Any, trusted: bool) -> Any:
    names = [*(f"AutoModelFor{task}" for task in _TASKS), "AutoModel"]
    own_code = [name for name in names if name in getattr(config, "auto_map", {})]
    if own_code and trusted:
        return getattr(transformers, own_code[0])
    for name in config.architectures or ():
        if isinstance(config, getattr(getattr(transformers, name, None), "config_class", None) or ()):
            return getattr(transformers, name)
    kinds = (getattr(transformers, name) for name in names)
    return next((kind for kind in kinds if type(config) in kind._model_mapping), transformers.AutoModel)


def _with_lora(model: Any, rank: int) -> Any:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"), low_cpu_mem_usage=True)
    for owner, slot, parameter in parameter_slots(model):
        if parameter.is_meta:
            setattr(owner, slot, nn.Parameter(hollow(parameter.shape, parameter.dtype), parameter.requires_grad))
    return model
