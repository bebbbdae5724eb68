"""Real checkpoints equal one process under tensor parallelism."""

import pytest
import torch
import torch.distributed as dist

from hf_parallel import ParallelPlugin
from tests.support import models
from tests.support.parity import Case, assert_parity, largest_share
from tests.test_dropout import with_dropout

CHECKPOINTS = {"gpt2": "distilbert/distilgpt2", "bert": "google-bert/bert-base-uncased", "t5": "google-t5/t5-small"}


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("family", "layout"), [("gpt2", "tp=2"), ("gpt2", "tp=2,sequence_parallel=true"), ("bert", "tp=2"), ("t5", "tp=2")]
)
def test_equals_one_process(pool, family, layout):
    def load(_):
        auto_class = models.auto_class(models.ENCODERS.get(family, "CausalLM"))
        options = {"dtype": torch.float32, **with_dropout(family, 0.0)}
        if dist.is_initialized():
            return ParallelPlugin().from_pretrained(auto_class, CHECKPOINTS[family], **options)
        return auto_class.from_pretrained(CHECKPOINTS[family], **options)

    case = Case(family, prepare=load, args={"learning_rate": 1e-4})
    assert largest_share(assert_parity(pool, case, layout), case) < 0.52
