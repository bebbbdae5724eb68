"""Models with scans and convolutions give one process's result, and their kernels do the work."""

import sys
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers
from torch import nn

from hf_parallel.modeling import token_mixers
from hf_parallel.plans import CausalConvolution, Scan, WholeSequence, register_token_mixer
from tests.support import models
from tests.support.gpu_kernels import flash_attention, trainer_within, with_attention
from tests.support.losses import token_losses, with_loss
from tests.support.packing import collate_packed, packed_samples
from tests.support.parity import Case, assert_parity, largest_share, plugin_for, refusal
from tests.support.pool import TIME_TO_COMPILE

CASES = {family: Case(family) for family in models.HYBRIDS}
CHECKPOINTED = {"activation_checkpointing": True}
SEQUENCE = "tp=2,sequence_parallel=true"
PROMPTS = torch.arange(4, 18).view(2, 7)
UNCHECKED = ",verify=false"  # These tests are the check.


@pytest.mark.parametrize("layout", ["cp=2", "cp=3", "cp=2,tp=2", "cp=2,pp=2", "cp=2,dp_shard=2"])
@pytest.mark.parametrize("family", CASES)
@pytest.mark.sampled(every_axis=False)
def test_context_parallel(pool, family, layout):
    assert_parity(pool, CASES[family], layout + UNCHECKED)


@pytest.mark.parametrize("layout", ["tp=2", "tp=3", SEQUENCE])
@pytest.mark.parametrize("family", CASES)
@pytest.mark.sampled(every_axis=False)
def test_tensor_parallel_splits_the_mixers(pool, family, layout):
    ranks = assert_parity(pool, CASES[family], layout + UNCHECKED)
    whole = {name: tuple(weight.shape) for name, weight in CASES[family].model().named_parameters()}
    convolutions = [name for name in whole if name.endswith(("conv1d.weight", "conv.conv.weight"))]
    assert convolutions
    if (family, layout) != ("qwen3_next", "tp=3"):  # It has two key heads, which it cannot share.
        assert all(rank["shapes"][name] < whole[name] for rank in ranks for name in convolutions)
    assert largest_share(ranks, CASES[family]) < 0.7


@pytest.mark.parametrize("layout", ["cp=2,cp_method=ulysses", "cp=3", "cp=2,pp=2,pp_schedule=1f1b"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
@pytest.mark.sweep
def test_left_padding_and_activation_checkpointing(pool, family, layout):
    case = Case(family, collator=partial(models.collate, side="left"), args=CHECKPOINTED)
    assert_parity(pool, case, layout + UNCHECKED)


def _mean_over_rows(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    return (losses.sum(1) / labelled.sum(1)).mean(), outputs


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
@pytest.mark.sweep
def test_a_loss_of_ones_own_and_adapters(pool, family):
    lora = partial(models.with_lora, target_modules=["q_proj", "in_proj", "in_proj_qkv"])
    case = Case(family, subclass=with_loss(_mean_over_rows), prepare=lora, args=CHECKPOINTED, accumulation=2)
    assert_parity(pool, case, "cp=2,tp=2" + UNCHECKED)


def _generated(family, layout, folder):
    """By a model that was loaded a shard at a time."""
    plugin = plugin_for(layout)
    model = plugin.from_pretrained(transformers.AutoModelForCausalLM, folder / "model")
    CASES[family].trainer(folder, plugin, model)
    return model.eval().generate(PROMPTS, max_new_tokens=5, do_sample=False, use_cache=True).tolist()


@pytest.mark.parametrize("layout", ["tp=2", SEQUENCE, "cp=2"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "granitemoehybrid", "lfm2"])
@pytest.mark.sweep
def test_loading_and_generating(pool, tmp_path, family, layout):
    model = CASES[family].model().eval()
    model.save_pretrained(tmp_path / "model")
    expected = model.generate(PROMPTS, max_new_tokens=5, do_sample=False).tolist()
    assert pool.run(2, _generated, family, layout + UNCHECKED, tmp_path) == [expected] * 2


@pytest.mark.sweep
def test_more_ranks_than_heads(pool):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    assert_parity(pool, Case("qwen3_5_text", config=heads), "cp=3" + UNCHECKED)


@pytest.mark.parametrize("layout", ["cp=2", "tp=2"])
@pytest.mark.sweep
def test_compiled(pool, layout):
    case = Case("nemotron_h", args={"torch_compile": True, "torch_compile_backend": "aot_eager"})
    assert_parity(pool, case, layout + UNCHECKED, time_limit=TIME_TO_COMPILE)


def _by_document(function, tokens, edges):
    """Runs `function` on each document of a single row. `tokens` gives the dimension of the tokens of each argument."""
    return lambda *args, **kwargs: [
        function(
            *(value.narrow(tokens[at], a, b - a) if at in tokens else value for at, value in enumerate(args)),
            **{
                name: value.narrow(tokens[name], a, b - a) if name in tokens else value
                for name, value in kwargs.items()
            },
        )
        for a, b in pairwise(edges)
    ]


def _edges(seq_idx):
    (row,) = seq_idx
    return [0, *(row.diff().nonzero()[:, 0] + 1).tolist(), len(row)]


@contextmanager
def _fast_kernels():
    """Stand-ins for causal_conv1d, flash-linear-attention and mamba_ssm, which keep packed documents apart."""

    def convolution(stock, hidden, *args, seq_idx=None, activation=None, **_):
        edges = [0, hidden.shape[2]] if seq_idx is None else _edges(seq_idx)
        assert edges[-1] == hidden.shape[2]
        return torch.cat(_by_document(stock, {0: 2}, edges)(hidden, *args, activation=activation), 2)

    def delta_rule(stock, *args, g, beta, cu_seqlens=None, **_):
        edges = [0, g.shape[1]] if cu_seqlens is None else sorted({*cu_seqlens.tolist()})
        assert edges[-1] == g.shape[1]
        run = _by_document(stock, dict.fromkeys([0, 1, 2, "g", "beta"], 1), edges)
        return torch.cat([each for each, _ in run(*args, g=g, beta=beta, use_qk_l2norm_in_kernel=True)], 1), None

    def mamba2(stock, *args, seq_idx=None, **kwargs):
        edges = [0, args[0].shape[1]] if seq_idx is None else _edges(seq_idx)
        return torch.cat(_by_document(stock, dict.fromkeys([0, 1, 3, 4], 1), edges)(*args, **kwargs), 1)

    def fused(stock, *args, **kwargs):
        assert not torch.distributed.is_initialized(), "The fused call went round the split."

    kernels = {"causal_conv1d_fn": convolution, "torch_chunk_gated_delta_rule": delta_rule}
    kernels |= {"mamba2_chunk_scan": mamba2, "mamba2_split_conv1d_scan_combined": fused}
    with pytest.MonkeyPatch.context() as patch:
        for family in ("qwen3_5", "nemotron_h", "lfm2"):
            file = vars(sys.modules.get(f"transformers.models.{family}.modeling_{family}", sys))
            for name in kernels.keys() & file.keys():
                patch.setitem(file, name, partial(kernels[name], file[name]))
        yield


def _with_fast_kernels(family, **options):
    return Case(
        family,
        **{"train_data": packed_samples(), "eval_data": packed_samples(seed=1)[:7]},
        collator=partial(collate_packed, marks=("positions", "boundaries"), flatten=True),
        subclass=trainer_within(flash_attention, _fast_kernels),
        **options,
    )


@pytest.mark.parametrize("layout", ["cp=2", "cp=3,cp_method=ulysses", SEQUENCE])
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
@pytest.mark.sampled(every_axis=False)
def test_kernels_keep_packed_documents_apart(pool, family, attention, layout):
    case = _with_fast_kernels(family, prepare=with_attention(attention), args=CHECKPOINTED)
    assert_parity(pool, case, layout + UNCHECKED)


def test_a_kernel_for_the_whole_layer_is_refused(pool, tmp_path):
    def train():
        trainer = CASES["qwen3_5_text"].trainer(tmp_path, plugin_for("cp=2" + UNCHECKED))
        trainer.model.model.layers[2].linear_attn.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
        trainer.train()

    assert "model.layers.2.linear_attn has mixed tokens without the call" in pool.refusal(2, train)


def decaying_sum(values, decay):
    weights = decay.sigmoid()[:, None, None] ** (torch.arange(values.shape[1])[:, None] - torch.arange(values.shape[1]))
    return torch.einsum("hts,bsh->bth", weights.tril(), values)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.linspace(0, 2, 24))

    def forward(self, hidden):
        return decaying_sum(hidden, self.decay) / 4


class Shift(nn.Module):
    def forward(self, hidden):
        return hidden + nn.functional.pad(hidden, (0, 0, 2, -2))


class RunningMean(nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None]


OWN = {
    Recurrent: ("decaying_sum", Scan({"values": "bth", "decay": "h"}, "bth")),
    Shift: ("Shift", CausalConvolution("bth", width=3)),
    RunningMean: ("RunningMean", WholeSequence()),
}


def _with_own(kind, *, registered):
    @contextmanager
    def registering():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(token_mixers, "_mixers", dict(token_mixers._mixers))
            if registered:
                register_token_mixer(*OWN[kind])
            yield

    def prepare(model):
        model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, kind())
        return model

    return Case(prepare=prepare, subclass=trainer_within(registering))


@pytest.mark.parametrize("kind", OWN)
def test_a_user_can_register_a_mixer(pool, kind):
    assert "model.layers.1.mlp mixes tokens" in refusal(pool, _with_own(kind, registered=False), "cp=2")
    assert_parity(pool, _with_own(kind, registered=True), "cp=2")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Scan({"x": "tbh"}, "bth"), "rows, which come first"),
        (lambda: Scan({"x": "bt."}, "bth"), "an argument with tokens and heads"),
        (lambda: CausalConvolution("bxy"), "does not give a mixer's dimensions"),
        (lambda: register_token_mixer(Shift, WholeSequence()), "name must be"),
        (lambda: register_token_mixer("Shift", "scan"), "mixer must be"),
    ],
)
def test_a_wrong_declaration_says_what_is_wanted(make, words):
    with pytest.raises(ValueError, match=words):
        make()
