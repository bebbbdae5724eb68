"""CPU stand-ins for the kernels that GPU scripts use, reached through Transformers' own code.

The real ones fail on the CPU tensors of a dry run. These fail while a Trainer is being built.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from types import MethodType, ModuleType, SimpleNamespace

import kernels
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.models.gpt_neo import modeling_gpt_neo
from transformers.models.llama import modeling_llama

HUB_FLASH = "kernels-community/flash-attn2"
device = SimpleNamespace(is_there=True, launches=Counter())


def launch(name):
    if not device.is_there:
        raise RuntimeError(f"{name} runs only on CUDA tensors.")
    device.launches[name] += 1


def trainer_within(*contexts, when_built=None):
    """For `Case.subclass`. All that the Trainer does happens in `contexts`, since ranks outlive a case."""

    def within(method):
        def call(self, *args, **kwargs):
            with ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context())
                return method(self, *args, **kwargs)

        return call

    def subclass(base):
        def build(self, *args, **kwargs):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(device, "is_there", False)
                base.__init__(self, *args, **kwargs)
            if when_built:
                when_built(self.model)

        methods = {name: within(getattr(base, name)) for name in ("train", "evaluate", "predict")}
        return type("WithKernels", (base,), {"__init__": within(build), **methods})

    return subclass


# Flash attention


def _attend(query, key, value, softmax_scale, causal, window_size, softcap, s_aux):
    """One document, as [tokens, heads, size]."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (softmax_scale or query.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(-len(key), 0) - torch.arange(-len(query), 0)[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    scores = scores.where(((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0)), -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def _flash(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None):
    launch("flash")
    return torch.stack(
        [_attend(*row, softmax_scale, causal, window_size, softcap, s_aux) for row in zip(q, k, v, strict=True)]
    )


def _flash_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    launch("flash")
    for edges, tokens, longest in ((cu_seqlens_q, q, max_seqlen_q), (cu_seqlens_k, k, max_seqlen_k)):
        assert edges.dtype == torch.int32
        assert (edges[0], edges[-1]) == (0, len(tokens)), "The kernel would read out of bounds."
        assert edges.diff().max() <= longest
    spans = ([slice(*span) for span in pairwise(edges.tolist())] for edges in (cu_seqlens_q, cu_seqlens_k))
    options = softmax_scale, causal, window_size, softcap, s_aux
    return torch.cat([_attend(q[at], k[keys], v[keys], *options) for at, keys in zip(*spans, strict=True)])


@contextmanager
def flash_attention():
    def imports(implementation, *args, **kwargs):
        assert implementation in ("flash_attention_2", HUB_FLASH), f"There is no kernel {implementation}."
        return _flash, _flash_varlen, None, flash_utils._pad_input, flash_utils._unpad_input

    masks = transformers.AttentionMaskInterface._global_mapping
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash_utils, "_lazy_imports", imports)
        patch.setattr(flash_utils, "_loaded_implementation", None)
        flash_utils.lazy_import_flash_attention("flash_attention_2")  # as loading a model does
        patch.setitem(transformers.AttentionInterface._global_mapping, HUB_FLASH, flash_attention_forward)
        patch.setitem(masks, HUB_FLASH, masks["flash_attention_2"])
        # It imports this only where flash attention is installed.
        patch.setattr(modeling_gpt_neo, "_flash_attention_forward", flash_utils._flash_attention_forward, raising=False)
        yield


@contextmanager
def flex_attention():
    """Flex attention has no backward pass on the CPU. It follows the same mask function as SDPA."""

    def attend(module, query, key, value, mask, scaling=None, softcap=None, **kwargs):
        launch("flex")
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        scores = query @ key.mT * scaling
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        return (scores.where(mask, -1e30).softmax(-1) * mask @ value).transpose(1, 2).contiguous(), None

    def mask(**asked):
        launch("flex")
        return transformers.masking_utils.sdpa_mask(**asked | {"allow_is_causal_skip": False})

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(transformers.AttentionInterface._global_mapping, "flex_attention", attend)
        patch.setitem(transformers.AttentionMaskInterface._global_mapping, "flex_attention", mask)
        yield


def with_attention(name):
    """For `Case.prepare`. Asking for it when the model is made would look for CUDA."""

    def prepare(model):
        model.config._attn_implementation = name
        return model

    return prepare


# Kernels from the Hub


def _rms_norm(norm, hidden):
    return functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _rotated(cos, sin, *tensors):
    return tuple(x * cos[:, None] + modeling_llama.rotate_half(x) * sin[:, None] for x in tensors)


class _Norm(nn.Module):
    def forward(self, hidden_states):
        launch("hub norm")
        return _rms_norm(self, hidden_states)


class _NormWithoutBackward(nn.Module):
    def forward(self, hidden_states):
        launch("hub norm")
        return _rms_norm(self, hidden_states).detach()


class _Silu(nn.Module):
    def forward(self, input):
        launch("hub activation")
        return functional.silu(input)


class _Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        launch("hub rotary")
        return _rotated(cos, sin, q, k)


class _Repository:
    def __init__(self, layer):
        self.load = lambda: layer


def hub_kernels():
    norms = {kernels.Mode.TRAINING: _Repository(_Norm), kernels.Mode.INFERENCE: _Repository(_NormWithoutBackward)}
    layers = {"RMSNorm": norms, "SiLU": _Repository(_Silu), "rotary_pos_emb": _Repository(_Rotary)}
    return kernels.use_kernel_mapping({name: {"cpu": layer} for name, layer in layers.items()}, inherit_mapping=False)


def with_hub_kernels(model):
    """For `Case.prepare`: as `from_pretrained` leaves a model."""
    with hub_kernels():
        model.eval().set_use_kernels(True)
    return model


# Fused losses, and Liger


class _FusedLoss(torch.autograd.Function):
    """As Liger's, it needs real memory, and finds its gradients in the forward pass."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        launch("fused loss")
        assert type(weight) in (torch.Tensor, nn.Parameter)
        with torch.enable_grad():
            inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
            # Like the kernel, it does not check a label against the size of the vocabulary.
            loss = functional.cross_entropy(
                functional.linear(*inputs), labels.clamp(max=len(weight) - 1), reduction="sum"
            )
            ctx.save_for_backward(*torch.autograd.grad(loss, inputs))
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * each for each in ctx.saved_tensors), None


def fused_forward(self, input_ids=None, labels=None, skip_logits=None, num_items_in_batch=None, **kwargs):
    hidden = self.model(input_ids=input_ids, **kwargs)[0]
    if labels is None:
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(hidden))
    targets = functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    loss = _FusedLoss.apply(hidden.flatten(0, 1), self.lm_head.weight, targets)
    return {"loss": loss / ((targets != -100).sum() if num_items_in_batch is None else num_items_in_batch)}


def _liger_rotary(q, k, cos, sin, unsqueeze_dim=1):
    launch("liger rotary")
    return _rotated(cos, sin, q, k)


def _liger_norm(self, hidden):
    launch("liger norm")
    return _rms_norm(self, hidden)


def _liger_mlp(self, hidden):
    launch("liger mlp")
    return self.down_proj(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


_LIGER_OPS = ModuleType("liger_kernel.ops")  # Dynamo imports the module of a function that it traces.


def _of_liger(function):
    """The same function, as if Liger had defined it."""
    vars(_LIGER_OPS).update(globals(), __name__=_LIGER_OPS.__name__)
    return type(function)(function.__code__, vars(_LIGER_OPS), None, function.__defaults__)


class LigerRMSNorm(nn.Module):
    __module__, forward = "liger_kernel.transformers", _of_liger(_liger_norm)

    def __init__(self, size, eps):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(size)), eps


class LigerSwiGLUMLP(nn.Module):
    __module__, forward = "liger_kernel.transformers", _of_liger(_liger_mlp)

    def __init__(self, config):
        super().__init__()
        sizes = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = (nn.Linear(*sizes, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(*sizes[::-1], bias=False)


def _patch_instance(model, fused_linear_cross_entropy=True, cross_entropy=False):
    if fused_linear_cross_entropy:
        model.forward = MethodType(_of_liger(fused_forward), model)
    for layer in model.model.layers:
        layer.mlp.forward = MethodType(LigerSwiGLUMLP.forward, layer.mlp)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm, model.model.norm):
            norm.forward = MethodType(LigerRMSNorm.forward, norm)


@contextmanager
def liger_installed():
    """For `use_liger_kernel`, which patches a Llama that exists."""
    package = ModuleType("liger_kernel.transformers")
    package._apply_liger_kernel_to_instance = _patch_instance
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "liger_kernel", ModuleType("liger_kernel"))
        patch.setitem(sys.modules, package.__name__, package)
        patch.setitem(sys.modules, _LIGER_OPS.__name__, _LIGER_OPS)
        patch.setattr("transformers.integrations.liger.is_liger_kernel_available", lambda: True)
        yield


@contextmanager
def liger_in_the_file():
    """As after `apply_liger_kernel_to_llama()`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_llama, "apply_rotary_pos_emb", _of_liger(_liger_rotary))
        patch.setattr(modeling_llama, "LlamaRMSNorm", LigerRMSNorm)
        patch.setattr(modeling_llama, "LlamaMLP", LigerSwiGLUMLP)
        patch.setattr(modeling_llama.LlamaForCausalLM, "forward", _of_liger(fused_forward))
        yield
