"""Real checkpoints equal one process under tensor parallelism."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from hf_parallel import ParallelPlugin
from hf_parallel.distributed.shard_spec import index, whole
from tests.support import models
from tests.support.libraries import two_ranks_multiplying
from tests.support.parity import Case, assert_close, assert_parity, largest_share, reference, run_case
from tests.tensor_parallel.test_dropout import with_dropout

CHECKPOINTS = {"gpt2": "distilbert/distilgpt2", "bert": "google-bert/bert-base-uncased", "t5": "google-t5/t5-small"}


def pretrained(family, dtype=torch.float32, **fields):
    def load(_):
        auto_class = models.auto_class(models.ENCODERS.get(family, "CausalLM"))
        options = {"dtype": dtype, **with_dropout(family, 0.0)}
        if dist.is_initialized():
            return ParallelPlugin().from_pretrained(auto_class, CHECKPOINTS[family], **options)
        return auto_class.from_pretrained(CHECKPOINTS[family], **options)

    return Case(family, prepare=load, args={"learning_rate": 1e-4}, **fields)


@pytest.mark.pretrained
def test_bert_equals_one_process(pool):
    case = pretrained("bert")
    assert largest_share(assert_parity(pool, case, "tp=2"), case) < 0.52


@pytest.mark.pretrained
def test_t5_equals_one_process_on_the_same_library(pool):
    """In the second step one ReLU's input is within rounding of zero, and oneDNN can put it on the other side."""
    case = pretrained("t5")
    with two_ranks_multiplying(pool, with_onednn=False):
        assert largest_share(assert_parity(pool, case, "tp=2"), case) < 0.52


@pytest.mark.pretrained
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_t5_with_rounded_relus_equals_one_process_on_another_library(pool):
    def load_rounded(tiny):
        model = pretrained("t5").prepare(tiny)
        for module in list(model.modules()):
            if isinstance(getattr(module, "act", None), torch.nn.ReLU):
                module.act = torch.nn.Softplus(beta=5)
        return model

    with two_ranks_multiplying(pool, with_onednn=True):
        assert_parity(pool, replace(pretrained("t5"), prepare=load_rounded), "tp=2")


@pytest.mark.pretrained
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_gpt2_with_a_whole_head_equals_one_process(pool, sequence_parallel):
    layout = {"tp_size": 2, "sequence_parallel": sequence_parallel, "plan": {"lm_head": "non_parallel"}}
    assert_parity(pool, pretrained("gpt2"), layout)


@pytest.mark.pretrained
def test_gpt2_with_a_split_head_is_nearer_to_float64_than_one_process(pool, tmp_path):
    """Here one process's own fp32 softmax is off by more than the tolerance, and shards round in another way."""

    def in_float64(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch

    def error(gradients):
        return max((values - exact[name][index(box)]).abs().max() for name in exact for box, values in gradients[name])

    case = pretrained("gpt2")
    precise = pretrained("gpt2", torch.float64, trainer_options=lambda _: {"compute_loss_func": in_float64})
    exact, stock = reference(precise)["gradients"][0], reference(case)
    stock_error = error({name: [(whole(tensor.shape), tensor)] for name, tensor in stock["gradients"][0].items()})
    ranks = pool.run(2, run_case, case, "tp=2", tmp_path)
    assert largest_share(ranks, case) < 0.52
    for rank in ranks:
        assert error(rank["gradients"][0]) < stock_error
        assert_close([*rank["loss"], *rank["eval_loss"]], [*stock["loss"], *stock["eval_loss"]], "losses")
