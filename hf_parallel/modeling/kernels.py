"""GPU kernels that take the place of Transformers' own code: flash and flex attention, Hub kernels, and Liger's.

They compute what that code does, but not on the CPU. So whatever tries a model out runs it `without_kernels`.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.hub_kernels import is_kernel

from hf_parallel.utils.patching import packages_behind

LIGER = "liger_kernel"
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
_PORTABLE_EXPERTS = (None, "eager", "auto", "grouped_mm", "batched_mm")
_ABSENT = object()
_Change = tuple[dict[str, Any], str, Any]  # the attributes of an object, a name, and its new value


def has_flash_rules(implementation: str | None) -> bool:
    """Hub kernels have names of their own, and are known by their mask."""
    masks = AttentionMaskInterface()
    return masks.get(implementation) is masks["flash_attention_2"]


def uses_flash(model: nn.Module) -> bool:
    return any(has_flash_rules(config._attn_implementation) for config in _configs_of(model))


def has_portable_experts(config: Any) -> bool:
    return vars(config).get(_EXPERTS) in _PORTABLE_EXPERTS


def has_kernel_forward(module: nn.Module) -> bool:
    """Whether a kernel's `forward` was bound to this instance, in place of that of its class."""
    forward = vars(module).get("forward")
    if not isinstance(forward, MethodType):
        return False
    return "_kernel_repo" in vars(module) or LIGER in packages_behind(forward)


@contextmanager
def without_kernels(model: nn.Module) -> Iterator[None]:
    has_sdpa = all(part._supports_sdpa for part in model.modules() if isinstance(part, PreTrainedModel))
    with _changed(_in_model(model, "sdpa" if has_sdpa else "eager")), stock_functions(model):
        yield


def stock_functions(model: nn.Module) -> AbstractContextManager[None]:
    """Liger replaces functions, such as the rotary embedding, in the file of a model. In the body they are back."""
    return _changed(_in_files(model))


def remove_kernels(copy: nn.Module) -> None:
    """For good, from a copy whose costs are counted. Its attention keeps no scores, as the kernel's would not."""
    AttentionInterface.register("hf_parallel_fused", _fused_attention)
    for change in list(_in_model(copy, "hf_parallel_fused")):
        _set(*change)


@contextmanager
def _changed(changes: Iterable[_Change]) -> Iterator[None]:
    with ExitStack() as stack:
        for attributes, name, value in list(changes):
            stack.callback(_set, attributes, name, attributes.get(name, _ABSENT))
            _set(attributes, name, value)
        yield


def _set(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def _configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


def _in_model(model: nn.Module, attention: str) -> Iterator[_Change]:
    for config in _configs_of(model):
        name = config._attn_implementation or "eager"
        if has_flash_rules(name) or is_kernel(name) or name == "flex_attention":
            yield vars(config), _ATTENTION, attention
        if not has_portable_experts(config):
            yield vars(config), _EXPERTS, "grouped_mm"
    for module in model.modules():
        kind, attributes = type(module), vars(module)
        if attributes.get("_use_kernels"):  # or `train` and `eval` would bring them back
            yield attributes, "_use_kernels", False
        if functions := attributes.get("_kernel_funcs"):
            yield attributes, "_kernel_funcs", {name: type(function)() for name, function in functions.items()}
        if kind.__module__.startswith(f"{LIGER}."):
            yield attributes, "forward", MethodType(_like_liger, module)
        elif kind.__module__.startswith("transformers.") and kind.__name__.endswith("FlashAttention2"):
            yield attributes, "forward", MethodType(kind.__mro__[1].forward, module)  # type: ignore[attr-defined]
        elif has_kernel_forward(module):
            yield attributes, "forward", _ABSENT


def _in_files(model: nn.Module) -> Iterator[_Change]:
    names = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    for file in (sys.modules[name] for name in names if name.startswith("transformers.models.")):
        for name, value in vars(file).items():
            if isinstance(value, FunctionType) and LIGER in packages_behind(value):
                yield vars(file), name, _as_written(file, name) or value


@cache
def _as_written(file: ModuleType, name: str) -> Callable[..., Any] | None:
    """Nothing refers to a replaced function any more, so it is read from its file again."""
    for definition in ast.parse(inspect.getsource(file)).body:
        if isinstance(definition, ast.FunctionDef) and definition.name == name:
            definition.decorator_list, defined = [], dict[str, Any]()
            exec(compile(ast.Module([definition], []), inspect.getfile(file), "exec"), vars(file), defined)
            return defined[name]
    return None


def _like_liger(layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Liger's own classes are gated MLPs, norms and experts. This has their shapes, and treats each token alone."""
    linear = {name: child for name, child in layer.named_children() if next(child.parameters(), None) is not None}
    if (down := linear.pop("down_proj", linear.pop("w2", None))) is not None:
        projections = [projection(hidden) for projection in linear.values()]
        return down(torch.mul(*projections if len(projections) == 2 else projections[0].chunk(2, -1)))
    hidden = functional.rms_norm(hidden, hidden.shape[-1:])
    for weight in layer.parameters():
        hidden = hidden * weight if weight.shape == hidden.shape[-1:] else hidden
    return hidden


def _fused_attention(*args: Any, softcap: float | None = None, **kwargs: Any) -> Any:
    return AttentionInterface()["sdpa"](*args, **kwargs)
