"""Training under context parallelism, on real batches."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

from hf_parallel.context_parallel.collator import WHOLE
from tests.support import models
from tests.support.losses import with_loss
from tests.support.parity import LENGTHS, Case, assert_close, assert_parity, largest_share, plugin_for, refusal


def test_the_collator_shifts_and_numbers_before_it_splits(pool, tmp_path):
    def first_batch():
        case = Case(train_data=[{"input_ids": [*range(10, 17)], "labels": [*range(10, 17)]}])
        batch = next(iter(case.trainer(tmp_path, plugin_for("cp=2")).get_train_dataloader()))
        return {name: batch[name][0].tolist() for name in batch if name not in (WHOLE, "labels")}

    assert pool.run(2, first_batch) == [
        {"input_ids": [10, 11, 16, 0], "position_ids": [0, 1, 6, 0], "shift_labels": [11, 12, -100, -100]},
        {"input_ids": [12, 13, 14, 15], "position_ids": [2, 3, 4, 5], "shift_labels": [13, 14, 15, 16]},
    ]


def _packed(sample, lengths):
    positions = [position for length in lengths for position in range(length)]
    return {"input_ids": sample["input_ids"], "labels": sample["labels"], "position_ids": positions}


def _shifted_by_two(rows):
    batch = models.collate(rows)
    return {**batch, "shift_labels": torch.nn.functional.pad(batch["labels"][:, 2:], (0, 2), value=-100)}


def _ignoring_shift_labels(model):
    class OwnHead(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
            loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            return {"loss": loss, "logits": logits}

    model.__class__ = OwnHead
    return model


DOCUMENTS = [(5, 7, 4), (16,), (1, 1, 11, 3)]
PACKED = [_packed(sample, DOCUMENTS[number % 3]) for number, sample in enumerate(models.samples([16] * 11))]
FOR_TRL = [{"input_ids": row["input_ids"], "seq_lengths": [5, 7, 4]} for row in PACKED]
DYNAMIC = {"max_position_embeddings": 20, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100}}
ON_THE_LEFT = partial(models.collate, side="left")
MASKS = {
    "left padding": Case(collator=ON_THE_LEFT, predict=True),
    "labels on padding": Case(collator=lambda rows: {**(batch := models.collate(rows)), "labels": batch["input_ids"]}),
    "packed documents in a window": Case("mistral", train_data=PACKED, eval_data=PACKED[:7]),
    "flattened": Case(collator=transformers.DataCollatorWithFlattening()),
    "packed by TRL": Case(collator=TrlCollator(3, padding_free=True), train_data=FOR_TRL, eval_data=FOR_TRL[:7]),
    "soft caps, and windows by layer": Case("gemma2", collator=ON_THE_LEFT, predict=True),
    "sinks": Case("gpt_oss", collator=ON_THE_LEFT),
    "learned positions": Case("gpt2", config={"n_positions": max(LENGTHS)}),
    "bidirectional": Case("roberta", predict=True),
    "bidirectional and packed": Case("bert", train_data=PACKED, eval_data=PACKED[:7]),
    "bidirectional windows": Case("modernbert"),
}
OTHER_CASES = {
    "shorter than the ring": Case(train_data=models.samples([2, 3, 2, 2, 3, 2, 2, 3, 2])),
    "given shift_labels": Case(collator=_shifted_by_two),
    "a head that ignores shift_labels": Case(prepare=_ignoring_shift_labels),
    "label smoothing": Case(args={"label_smoothing_factor": 0.1}),
    "dynamic RoPE": Case(config=DYNAMIC),
    "sequence classification": Case(head="SequenceClassification"),
    "a batch that is not causal": Case(collator=lambda rows: {**models.collate(rows), "is_causal": False}),
    "a pooler": Case("bert", "SequenceClassification"),
    "patches of an image": Case("vit"),
    "a family without a plan": Case("starcoder2", config={"sliding_window": 4}),
}


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("method", ["ring", "ulysses"])
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sampled(every_axis=False)
def test_each_kind_of_mask_equals_one_process(pool, name, method, size):
    assert_parity(pool, MASKS[name], f"cp={size},cp_method={method}")


@pytest.mark.parametrize("name", OTHER_CASES)
@pytest.mark.sampled
def test_equals_one_process(pool, name):
    assert_parity(pool, OTHER_CASES[name], "cp=3")


@pytest.mark.parametrize(
    "others", ["tp=2,sequence_parallel=true", "pp=2,pp_schedule=zbv", "dp_shard=2", "dp_replicate=2"]
)
@pytest.mark.parametrize("method", ["ring", "ulysses"])
@pytest.mark.sweep
def test_packed_documents_with_other_axes_and_checkpointing(pool, method, others):
    case = Case(
        "gpt_oss", train_data=PACKED, eval_data=PACKED[:7], args={"activation_checkpointing": True}, predict=True
    )
    assert_parity(pool, case, f"cp=2,cp_method={method},{others}")


def test_weights_are_sharded_over_the_context_ranks_too(pool):
    assert largest_share(assert_parity(pool, case := Case(), "cp=2,dp_shard=2"), case) < 0.27


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_changing_one_document_leaves_the_others_alone(pool, tmp_path, method):
    def logits():
        trainer, row = Case().trainer(tmp_path, plugin_for(f"cp=2,cp_method={method}")), PACKED[0]
        changed = {**row, "input_ids": row["input_ids"][:5] + [9] * 7 + row["input_ids"][12:]}
        return [trainer.predict([sample]).predictions[0] for sample in (row, changed)]

    before, after = pool.run(2, logits)[0]
    assert (before != after).any(-1).tolist() == [False] * 5 + [True] * 7 + [False] * 4


def test_outside_the_trainer_the_model_attends_as_it_did(pool, tmp_path):
    def logits(layout):
        model = Case("gpt_oss").trainer(tmp_path, layout and plugin_for(layout)).model
        return model(torch.arange(4, 14)[None]).logits.detach()

    assert_close(pool.run(2, logits, "cp=2")[0], logits(None), "logits")


def test_dynamic_rope_sees_the_global_batch_on_data_ranks_too(pool):
    assert_parity(pool, OTHER_CASES["dynamic RoPE"], "dp_replicate=2")


class RunningSum(nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(1)


def _with_a_running_sum(place):
    def prepare(model):
        model.set_submodule(place, nn.Sequential(model.get_submodule(place), RunningSum()))
        return model

    return prepare


class LateScale(nn.Module):
    """It is 1 for all of a short trial."""

    def forward(self, hidden):
        return hidden * (1 + (torch.arange(hidden.shape[1]).float() / 8192).floor())[:, None]


def _with_a_scale_by_position(model):
    model.model.layers[3].mlp = nn.Sequential(model.model.layers[3].mlp, LateScale())
    return model


def _with_a_convolution(model):
    model.model.layers[1].mlp.conv = nn.Conv1d(24, 24, 3)
    return model


def _with_another_forward(model):
    model.model.layers[2].mlp.forward = RunningSum().forward
    return model


@pytest.mark.parametrize(
    ("case", "culprit"),
    [
        (Case(prepare=_with_a_convolution), "model.layers.1.mlp.conv, a Conv1d"),
        (Case("bloom"), "transformer.h.0"),
        (Case(prepare=_with_a_scale_by_position), "model.layers.3 counts positions"),
        (Case("albert", "MaskedLM", config={"num_hidden_groups": 2}), "albert_layer_groups do not each run once"),
        (Case(prepare=_with_another_forward), "model.layers.2.mlp mixes tokens"),
        (Case(prepare=lambda model: models.with_lora(model, alora_invocation_tokens=[66])), "Activated LoRA"),
        (Case(prepare=_with_a_running_sum("model.layers.2.mlp")), "model.layers.2.mlp mixes tokens"),
    ],
)
def test_layers_that_mix_tokens_outside_attention_are_refused_by_name(pool, case, culprit):
    assert culprit in refusal(pool, case, "cp=2")


def test_mixing_tokens_after_the_blocks_is_right(pool):
    assert_parity(pool, Case(prepare=_with_a_running_sum("model.norm")), "cp=2")


def test_a_4d_mask_is_refused(pool):
    def collator(rows):
        batch = models.collate(rows)
        return {**batch, "attention_mask": batch["attention_mask"][:, None, None].bool()}

    assert "4 dimensions" in refusal(pool, Case(collator=collator), "cp=2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inputs: {"attention_mask": inputs["attention_mask"][:, None, None].bool()}, "4 dimensions"),
        (lambda inputs: {"use_cache": True}, "Remove use_cache"),
    ],
)
def test_what_a_loss_adds_to_the_call_is_refused_too(pool, change, message):
    def loss(trainer, model, inputs):
        return (outputs := model(**inputs | change(inputs))).loss, outputs

    assert message in refusal(pool, Case(subclass=with_loss(loss)), "cp=2,pp=2")
