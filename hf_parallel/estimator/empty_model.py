"""A model to plan for, made from a config with no memory for its weights."""

from functools import partial
from importlib.util import find_spec
from typing import Any, NoReturn

import torch
import transformers
from torch import nn

from hf_parallel.modeling.introspection import parameter_slots
from hf_parallel.weights.lazy_tensor import LazyTensor

# Some types have several heads. The first here is the one that they are pretrained with.
_TASKS = {
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "AutoModelForSpeechSeq2Seq": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    "AutoModelForMaskedLM": transformers.MODEL_FOR_MASKED_LM_MAPPING,
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForImageClassification": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
}


def empty_model(
    config: Any,
    dtype: torch.dtype,
    *,
    lora_rank: int | None = None,
    adapter: Any = None,
    trusted: bool = False,
    kind: Any = None,
) -> Any:
    """`adapter` is a config of PEFT's, in place of LoRA on all linear layers. `trusted` lets a model's own code run."""
    if lora_rank and not find_spec("peft"):
        raise ValueError("LoRA needs PEFT: pip install peft")
    kind = kind or _class_of(config, trusted)
    build = partial(kind.from_config, trust_remote_code=trusted) if hasattr(kind, "from_config") else kind._from_config
    try:
        with torch.device("meta"):
            model = build(config, dtype=dtype)
        _make_buffers(model)
    except Exception as error:  # The model's own code may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot build a {config.model_type!r} model from its config: {cause}") from error
    model = _with_adapter(model, lora_rank, adapter) if lora_rank or adapter else model
    empties = {parameter: _empty(parameter) for parameter in model.parameters()}
    for owner, slot, parameter in parameter_slots(model):
        setattr(owner, slot, empties[parameter])
    return model


def _class_of(config: Any, trusted: bool) -> Any:
    own_code = {name: path for name, path in getattr(config, "auto_map", {}).items() if name.startswith("AutoModel")}
    named = [name for name, path in own_code.items() if str(path).rpartition(".")[2] in (config.architectures or ())]
    if trusted and (own := [*named, *(name for name in (*_TASKS, "AutoModel") if name in own_code)]):
        return getattr(transformers, own[0])
    for name in config.architectures or ():
        if isinstance(config, getattr(getattr(transformers, name, None), "config_class", None) or ()):
            return getattr(transformers, name)
    tasks = [name for name in _TASKS if type(config) in _TASKS[name]]
    if "AutoModelForImageTextToText" in tasks and getattr(config, "vision_config", None):
        return transformers.AutoModelForImageTextToText  # As a causal LM, Qwen3.5 would lose its tower.
    return getattr(transformers, next(iter(tasks), "AutoModel"))


def _with_adapter(model: Any, rank: Any, adapter: Any) -> Any:
    import peft

    adapter = adapter or peft.LoraConfig(r=rank, target_modules="all-linear")
    return peft.get_peft_model(model, adapter, low_cpu_mem_usage=True)


def _make_buffers(model: Any) -> None:
    """Transformers computes them as it does after loading a model, and leaves the parameters alone."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def _empty(parameter: nn.Parameter) -> torch.Tensor:
    empty = LazyTensor.of(parameter.shape, parameter.dtype, _unreadable)
    vars(empty)["_is_param"] = True  # as `nn.Parameter` would mark it, after a `detach` that would read it
    return empty.requires_grad_(parameter.requires_grad)


def _unreadable(box: object) -> NoReturn:
    raise ValueError("A model that is made for planning has no weights to read.")
