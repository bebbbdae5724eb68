"""Document boundaries go with their rows, wherever a batch is split or stacked."""

from functools import partial

import pytest
import torch

from hf_parallel.modeling.packing import joined_boundaries
from hf_parallel.pipeline_parallel.microbatch import scatter_inputs
from tests.support import models
from tests.support.gpu_kernels import flash_attention, trainer_within, with_attention
from tests.support.losses import assert_parity_by_weights, with_loss
from tests.support.packing import DOCUMENTS, collate_packed, flash_case, packed_samples
from tests.support.parity import LENGTHS, Case, assert_parity

sweep = partial(pytest.param, marks=pytest.mark.sweep)
ALL = ["positions", "boundaries"]


def _trl_collator():
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(pad_token_id=3)


def _for_trl(documents):
    rows = zip(packed_samples(documents), documents, strict=True)
    return [{"input_ids": row["input_ids"], "seq_lengths": list(lengths)} for row, lengths in rows]


@pytest.mark.parametrize("rows", [2, 5, 16])  # With 16, `cu_seq_lens` may look as if it had an entry for each row.
def test_a_micro_batch_is_what_the_collator_would_have_made_of_its_rows(rows):
    samples, collator = _for_trl((DOCUMENTS * 2)[:rows]), _trl_collator()
    parts = scatter_inputs(collator(samples), rows, 2)
    for part, mine in zip(parts, (samples[: -(-rows // 2)], samples[-(-rows // 2) :]), strict=True):
        torch.testing.assert_close(part, collator(mine), rtol=0, atol=0)


def test_boundaries_are_joined_again():
    whole = collate_packed(packed_samples()[:4], marks=ALL)
    joined = joined_boundaries(*scatter_inputs(whole, 4, 2))
    assert joined["cu_seq_lens_q"].unique().tolist() == whole["cu_seq_lens_q"].unique().tolist()
    assert joined["max_length_k"] == whole["max_length_k"]
    assert torch.equal(joined["seq_idx"], whole["seq_idx"])


@pytest.mark.parametrize(
    "layout",
    [
        "pp=2",
        sweep("dp_replicate=1,num_microbatches=2"),
        sweep("dp_shard=2,num_microbatches=3"),
        sweep("tp=2,sequence_parallel=true,num_microbatches=2"),
        sweep("cp=2,num_microbatches=2"),
        {"tp_size": 2, "plan": {"model.layers.*.self_attn": "data_parallel"}},
    ],
    ids=str,
)
def test_rows_that_trl_has_packed_equal_one_process(pool, layout):
    case = flash_case()
    case.train_data = case.eval_data = _for_trl([*DOCUMENTS[:8], (3, 4), (5, 4, 2), (9,)])
    case.collator = _trl_collator()
    assert_parity(pool, case, layout)


@pytest.mark.parametrize("marks", [["positions"], ["padding", "positions"], ["padding", *ALL]], ids=" ".join)
def test_a_micro_batch_does_not_begin_to_see_documents_that_flash_ignored_in_the_batch(pool, marks):
    assert_parity(pool, flash_case(marks=marks, flatten=False), "dp_replicate=1,num_microbatches=8")


def _mean_over_rows(trainer, model, inputs):
    labels = inputs.pop("labels")
    losses = torch.nn.functional.cross_entropy((outputs := model(**inputs)).logits.mT, labels, reduction="none")
    return losses.sum(1).mean() / 30, outputs


@pytest.mark.parametrize(
    "marks", [["positions"], ["boundaries"], sweep(["mask", "positions"]), sweep(["mask", *ALL])], ids=" ".join
)
@pytest.mark.sweep
def test_weights_are_found_for_a_loss_on_packed_rows(pool, marks):
    case = flash_case(marks=marks)
    plain = case.subclass
    case.subclass = lambda base: with_loss(_mean_over_rows)(plain(base))
    assert_parity_by_weights(pool, case, "dp_replicate=2")


def _with_gaps(rows):
    """Flash attention counts a window in real tokens."""
    batch = models.collate(rows)
    for number, row in enumerate(rows):
        if len(row["input_ids"]) % 2:
            batch["attention_mask"][number, 2], batch["labels"][number, 3] = 0, -100
    return batch


def test_rebalanced_rows_equal_one_process(pool):
    options = {"prepare": with_attention("flash_attention_2"), "subclass": trainer_within(flash_attention)}
    assert_parity(
        pool, Case("mistral", train_data=models.samples(LENGTHS), collator=_with_gaps, **options), "dp_replicate=2"
    )
