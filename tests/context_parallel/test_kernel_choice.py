"""Which CUDA kernel the ring takes. Fake tensors say that they are on a GPU, and torch checks our arguments on them."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hf_parallel.context_parallel import kernels
from hf_parallel.context_parallel.block_sparse import Tile
from tests.support.parity import assert_close

TILE = Tile(slice(0, 2), slice(0, 128), slice(0, 256))


def _fake_query(size):
    with FakeTensorMode():
        return torch.empty(2, 4, 128, size, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize(
    ("capability", "sizes"),
    [((7, 5), []), ((8, 0), [64, 192, 224, 256]), ((8, 9), [64, 192, 256]), ((9, 0), [64, 192, 224, 256])],
)
def test_flash_takes_the_head_sizes_for_which_this_gpu_has_a_backward_pass(monkeypatch, capability, sizes):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert [size for size in (60, 64, 192, 224, 256, 512) if kernels.has_flash(_fake_query(size))] == sizes


@pytest.mark.parametrize("choice", [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], ids=str)
def test_cudnn_takes_the_tiles_for_which_torch_would_choose_it_in_training(monkeypatch, choice):
    def choose(query, key, value, is_causal):
        assert query.requires_grad
        assert torch.is_grad_enabled()
        assert (query.shape[2], key.shape[2]) == TILE.shape[1:]
        return choice.value

    monkeypatch.setattr(torch, "_fused_sdp_choice", choose)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    query = torch.empty(2, 4, 128, 64, dtype=torch.bfloat16, device="meta")
    with torch.no_grad():
        assert kernels.fused_kernel(query, TILE) is (kernels.Cudnn if "CUDNN" in choice.name else kernels.CudaFlash)
        assert kernels.fused_kernel(query, Tile(*[slice(0, 2)] * 3, masked=True)) is kernels.CudaEfficient


def test_torch_still_tells_which_kernel_it_would_choose():
    assert kernels.torch_prefers_cudnn(torch.empty(2, 4, 128, 64), TILE) is False


@pytest.mark.parametrize("kind", [kernels.Cudnn, kernels.CudaFlash])
def test_the_operators_still_take_our_arguments(kind):
    query, key = (torch.empty(2, *shape, 256, dtype=torch.bfloat16, device="meta") for shape in ((4, 128), (2, 256)))
    kernel = kind(0.3)
    out, lse = kernel.forward(query, key, key)
    assert (out.shape, lse.shape) == (query.shape, query.shape[:3])
    assert [t.shape for t in kernel.backward(out, query, key, key, out, lse)] == [query.shape, key.shape, key.shape]


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("first", [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], ids=str)
def test_the_chosen_kernel_equals_plain_attention(first, size, causal):
    generator = torch.Generator().manual_seed(0)
    problem = [
        torch.randn(2, 256, heads, size, generator=generator).bfloat16().transpose(1, 2) for heads in (4, 2, 2, 4)
    ]
    *inputs, grad = (tensor.double().requires_grad_() for tensor in problem)
    out = scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)
    expected = [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    *inputs, grad = (tensor.cuda() for tensor in problem)
    with sdpa_kernel([first, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
        kind = kernels.fused_kernel(inputs[0], Tile(slice(0, 2), slice(0, 256), slice(0, 256), causal))
    kernel = kind(size**-0.5, causal)
    out, lse = kernel.forward(*inputs)
    for ours, plain in zip([out, *kernel.backward(grad, *inputs, out, lse)], expected, strict=True):
        assert_close(ours.cpu(), plain, kind.__name__, tolerance=2**-5)
