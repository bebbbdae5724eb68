"""Any loss that is a function of the batch and the model's outputs equals one process's, on every axis."""

import logging
from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import transformers
from torch.nn import functional

from tests.support import models
from tests.support.losses import AXES, IN_ORDER, data_with, takes_exact_way, token_losses, with_loss
from tests.support.parity import Case, assert_parity, plugin_for

CLASSES = torch.tensor([1.0, 5.0])


def _weighted_rows(trainer, model, inputs):
    outputs = model(inputs["input_ids"], inputs["attention_mask"])
    losses = functional.cross_entropy(outputs.logits, inputs["labels"], reduction="none")
    return (losses * inputs["w"]).sum() / inputs["w"].sum(), outputs


def _tags(trainer, model, inputs):
    outputs = model(inputs["input_ids"], inputs["attention_mask"])
    return functional.cross_entropy(outputs.logits.mT, inputs["tags"]), outputs


def _collate_tags(rows):
    batch = models.collate([{"labels" if name == "tags" else name: row[name] for name in row} for row in rows])
    return {"tags": batch.pop("labels"), **batch}


def _by_mode(trainer, model, inputs):
    if not model.training:
        return (outputs := model(**inputs)).loss, outputs
    losses, labelled, outputs = token_losses(model, inputs)
    return (losses.sum(1) / labelled.sum(1)).mean(), outputs


def _counted_and_kl(trainer, model, inputs):
    losses, _, outputs = token_losses(model, inputs)
    to_uniform, mask = -outputs.logits.log_softmax(-1).mean(-1), inputs["attention_mask"]
    return losses.sum() / trainer.count + 0.3 * (to_uniform * mask).sum() / mask.sum(), outputs


def _times(ranks):
    def loss(trainer, model, inputs):
        losses, _, outputs = token_losses(model, inputs)
        return losses.sum() / trainer.count * ranks(trainer), outputs

    return Case(subclass=with_loss(loss))


def _world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def _counting_across_ranks(total):
    def loss(trainer, model, inputs):
        losses, labelled, outputs = token_losses(model, inputs)
        return losses.sum() / total(trainer, labelled.sum()) * trainer.args.world_size, outputs

    return Case(subclass=with_loss(loss))


def _all_reduced(trainer, count):
    if dist.is_initialized():
        dist.all_reduce(count)
    return count


def _ignoring_padding(trainer, model, inputs):
    outputs = model(inputs["input_ids"], inputs["attention_mask"])
    return functional.cross_entropy(outputs.logits[:, :-1].mT, inputs["labels"][:, 1:], ignore_index=3), outputs


def _labels_padded_like_tokens(rows):
    batch = models.collate(rows)
    return batch | {"labels": batch["input_ids"].clone()}


def _class_weights_by_hand(trainer, model, inputs):
    outputs, weights = model(inputs["input_ids"], inputs["attention_mask"]), CLASSES[inputs["labels"]]
    losses = -outputs.logits.log_softmax(-1).gather(1, inputs["labels"][:, None])[:, 0]
    return (losses * weights).sum() / weights.sum(), outputs


def _pooled(model, tokens, mask):
    outputs = model(tokens, mask)
    return functional.normalize((outputs.logits * mask[..., None]).sum(1), dim=-1), outputs


def _in_batch_negatives(gather):
    def loss(trainer, model, inputs):
        rank = dist.get_rank() if dist.is_initialized() else 0
        queries, outputs = _pooled(model, inputs["input_ids"], inputs["attention_mask"])
        keys, _ = _pooled(model, inputs["input_ids"] // 2, inputs["attention_mask"])
        keys = gather(trainer, keys, rank) if dist.is_initialized() else keys
        return functional.cross_entropy(5 * queries @ keys.T, torch.arange(len(queries)) + rank * len(queries)), outputs

    return Case(subclass=with_loss(loss))


def _gather_with_gradient(trainer, keys, rank):
    return torch.cat(torch.distributed.nn.functional.all_gather(keys))


def _gather_and_put_back(trainer, keys, rank):
    dist.all_gather(parts := [torch.empty_like(keys) for _ in range(dist.get_world_size())], keys)
    parts[rank] = keys
    return torch.cat(parts)


def _gather_by_accelerator(trainer, keys, rank):
    everyone, start = trainer.accelerator.gather(keys), trainer.args.process_index * len(keys)
    return torch.cat([everyone[:start], keys, everyone[start + len(keys) :]])


def _against_the_base_model(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    with torch.no_grad(), model.disable_adapter():
        reference, *_ = token_losses(model, inputs)
    return (losses + (losses - reference).square()).sum() / labelled.sum(), outputs


def _of_tokens(function, **options):
    def loss(trainer, model, inputs):
        losses, labelled, outputs = token_losses(model, inputs)
        return function(losses, labelled, trainer), outputs

    return Case(subclass=with_loss(loss), **options)


def _unlabelled_half(number, row):
    return {"labels": [-100] * len(row["labels"])} if number % 8 < 4 and number < 8 else {}


def _editing_its_labels(trainer, model, inputs):
    outputs, labelled = model(inputs["input_ids"], inputs["attention_mask"]), inputs["labels"][:, 1:] != -100
    labels = inputs["labels"].clamp_(min=0)[:, 1:]
    losses = functional.cross_entropy(outputs.logits[:, :-1].mT, labels, reduction="none") * labelled
    return (losses.sum(1) / labelled.sum(1)).mean(), outputs


def _of_rows(function, columns=lambda number, row: {}, **options):
    def loss(trainer, model, inputs):
        outputs = model(inputs["input_ids"], inputs["attention_mask"])
        return function(functional.cross_entropy(outputs.logits, inputs["labels"], reduction="none"), inputs), outputs

    data = data_with(columns, "SequenceClassification", [9] * 16)
    return Case(head="SequenceClassification", subclass=with_loss(loss), args=IN_ORDER, **data, **options)


def _balanced(losses, inputs):
    return (losses * (len(losses) / torch.bincount(inputs["labels"]).clamp(min=1))[inputs["labels"]]).mean()


def _two_tasks(losses, inputs):
    is_rare = inputs["w"] > 1
    return sum((losses * task).sum() / task.sum().clamp(min=1) for task in (is_rare, ~is_rare))


def _later(number, row):
    return {"w": 5.0 if number in (10, 11, 13) else 1.0}


def _calling_again_for_some(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    if (chosen := inputs["attention_mask"].sum(1) == 23).any():
        return losses.sum() / labelled.sum() - model(inputs["input_ids"][chosen]).logits.mean(), outputs
    return losses.sum() / labelled.sum(), outputs


def _on_what_it_generates(trainer, model, inputs):
    tokens = model.generate(inputs["input_ids"][:, :3], max_new_tokens=2, min_new_tokens=2, use_cache=False)
    return (outputs := model(tokens)).logits.logsumexp(-1).mean(), outputs


# Weights can split these.
ADDITIVE = {
    "a weight for each row": Case(
        head="SequenceClassification",
        subclass=with_loss(_weighted_rows),
        **data_with(lambda number, row: {"w": (0.2, 1.0, 5.0)[number % 3]}, "SequenceClassification"),
    ),
    "labels named tags": Case(
        head="TokenClassification",
        subclass=with_loss(_tags),
        collator=_collate_tags,
        args={"label_names": ["tags"]},
        **data_with(lambda number, row: {"tags": row["labels"], "labels": None}, "TokenClassification"),
    ),
    "another loss in training": Case(subclass=with_loss(_by_mode)),
    "rows with only a KL term": Case(
        subclass=with_loss(_counted_and_kl), args=IN_ORDER, train_data=data_with(_unlabelled_half)["train_data"]
    ),
    "times num_processes": _times(lambda trainer: trainer.accelerator.num_processes),
    "times args.world_size": _times(lambda trainer: trainer.args.world_size),
    "times get_world_size": _times(lambda trainer: _world_size()),
    "an all-reduced count": _counting_across_ranks(_all_reduced),
    "a gathered count": _counting_across_ranks(lambda trainer, count: trainer.accelerator.gather(count).sum()),
    "labels edited in place": Case(subclass=with_loss(_editing_its_labels)),
    "weights that add up to 1": _of_rows(lambda losses, x: (losses * (x["w"] / x["w"].sum())).sum(), _later),
    "ignore_index": Case(subclass=with_loss(_ignoring_padding), collator=_labels_padded_like_tokens),
    "another mean from step 2": _of_tokens(
        lambda losses, labelled, trainer: losses.sum() / (len(losses) if trainer.state.global_step else labelled.sum())
    ),
    "a mean with unlabelled micro-batches": _of_tokens(
        lambda losses, labelled, _: losses.sum() / labelled.sum(),
        args=IN_ORDER,
        train_data=data_with(_unlabelled_half)["train_data"],
    ),
}
NOT_ADDITIVE = {
    "class weights by hand": Case(head="SequenceClassification", subclass=with_loss(_class_weights_by_hand)),
    "classes balanced in the batch": _of_rows(_balanced, lambda number, row: {"labels": int(number % 8 > 5)}),
    "a rare task": _of_rows(_two_tasks, _later),
    "a second call for some rows": Case(subclass=with_loss(_calling_again_for_some)),
    "gathered negatives": _in_batch_negatives(_gather_with_gradient),
    "gathered negatives put back": _in_batch_negatives(_gather_and_put_back),
    "negatives from the accelerator": _in_batch_negatives(_gather_by_accelerator),
    "a root of a mean": _of_tokens(lambda losses, labelled, _: (losses.sum() / labelled.sum()).sqrt()),
    "hard examples": _of_tokens(lambda losses, labelled, _: losses[losses > 4.5].mean()),
    "the hardest rows": _of_tokens(lambda losses, *_: losses.sum(1).topk(3).values.mean() / 10),
    "a mean over the padding too": _of_tokens(lambda losses, labelled, _: losses.mean()),
    "a faint term across rows": _of_tokens(
        lambda losses, labelled, _: losses.sum() / labelled.sum() + 1e-4 * losses.sum(1).logsumexp(0)
    ),
    "across rows from step 2": _of_tokens(
        lambda losses, labelled, trainer: losses.sum(1).std() if trainer.state.global_step else losses.sum() / 100,
        eval_data=models.samples([9, 5, 7, 8]),
    ),
}
ADAPTER_OFF = Case(prepare=models.with_lora, subclass=with_loss(_against_the_base_model))


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("name", ADDITIVE | NOT_ADDITIVE)
@pytest.mark.sampled("name")
def test_a_habit(pool, name, layout):
    assert_parity(pool, (ADDITIVE | NOT_ADDITIVE)[name], layout)


@pytest.mark.parametrize("layout", ["dp_replicate=2", "pp=2"])
@pytest.mark.parametrize("name", ADDITIVE)
@pytest.mark.sampled
def test_a_loss_that_weights_can_split_is_not_slowed(pool, name, layout):
    assert not takes_exact_way(pool, ADDITIVE[name], layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.sampled(every_axis=False)
def test_adapters_may_be_switched_off_inside_the_loss(pool, layout):
    assert_parity(pool, ADAPTER_OFF, layout)


@pytest.mark.parametrize(
    "layout",
    [
        *AXES,
        "tp=2,sequence_parallel=true",
        "pp=2,pp_schedule=zbv",
        "pp=2,dp_shard=2",
        "pp=2,cp=2",
        "pp=2,tp=2,sequence_parallel=true",
        "tp=2,dp_shard=2",
        "cp=2,dp_shard=2",
    ],
)
@pytest.mark.parametrize("variant", ["tied", "checkpointing"])
@pytest.mark.sampled
def test_the_exact_way_with_accumulation(pool, layout, variant):
    changes = {
        "tied": {"config": {"tie_word_embeddings": True}},
        "checkpointing": {"args": {"activation_checkpointing": True}},
    }
    case = replace(NOT_ADDITIVE["gathered negatives"], accumulation=2, predict=True, **changes[variant])
    case.eval_data = models.samples([13] * 7)
    assert_parity(pool, case, layout)


def _spread_of_the_stock_loss(trainer, model, inputs):
    outputs = model(**inputs)
    return outputs.loss + outputs.logits[:, 0].std(0, correction=0).mean(), outputs


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2,pp_schedule=1f1b"])
@pytest.mark.parametrize("family", ["t5", "bart", "bert", "gpt2", "gemma2", "mixtral", "vit", "llava", "whisper"])
@pytest.mark.sampled
def test_the_exact_way_on_other_models(pool, family, layout):
    assert_parity(pool, Case(family, subclass=with_loss(_spread_of_the_stock_loss), accumulation=2), layout)


def _adapter_on_and_off(trainer, model, inputs):
    with model.disable_adapter():
        plain, *_ = token_losses(model, inputs)
    losses, _, outputs = token_losses(model, inputs)
    return (losses - plain).sum(1).logsumexp(0), outputs


def test_a_micro_batch_runs_again_with_the_settings_that_it_had(pool):
    prepare = partial(models.with_lora, modules_to_save=["norm"])
    assert_parity(pool, Case(prepare=prepare, subclass=with_loss(_adapter_on_and_off), accumulation=2), "dp_shard=2")


def test_weights_that_differ_only_in_a_later_batch(pool):
    rows = data_with(lambda number, row: {"w": 5.0 if number == 21 else 1.0}, "SequenceClassification", [9] * 24)
    case = Case(
        head="SequenceClassification", subclass=with_loss(_weighted_rows), args=IN_ORDER, accumulation=2, **rows
    )
    assert_parity(pool, case, "dp_replicate=2")


def _with_own_step(loss):
    class_of = with_loss(loss)
    return lambda base: type("OwnStep", (class_of(base),), {"training_step": lambda *args: base.training_step(*args)})


def _by_torchs_class_weights(trainer, model, inputs):
    outputs = model(inputs["input_ids"], inputs["attention_mask"])
    return functional.cross_entropy(outputs.logits, inputs["labels"], CLASSES), outputs


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.parametrize("loss", [_by_torchs_class_weights, _class_weights_by_hand])
@pytest.mark.sampled("loss", every_axis=False)
def test_batches_that_a_subclass_passes_on_one_at_a_time(pool, loss, layout):
    data = data_with(lambda number, row: {"labels": int(number % 8 > 5)}, "SequenceClassification")
    options = {"subclass": _with_own_step(loss), "accumulation": 2, "args": IN_ORDER}
    assert_parity(pool, Case(head="SequenceClassification", **options, **data), layout)


@pytest.mark.parametrize("layout", ["pp=2", "dp_shard=2", "tp=2"])
@pytest.mark.sampled(every_axis=False)
def test_preferences_whose_losses_all_start_equal(pool, layout):
    def loss(trainer, model, inputs):
        losses, _, outputs = token_losses(model, inputs)
        with torch.no_grad(), model.disable_adapter():
            reference, *_ = token_losses(model, inputs)
        chosen, rejected = (reference - losses).sum(1).chunk(2)
        return functional.softplus(0.1 * (rejected - chosen)).mean(), outputs

    options = {"prepare": partial(models.with_lora, init_lora_weights=True), "collator": _Pairs(), "accumulation": 2}
    assert_parity(pool, Case(subclass=with_loss(loss), **options), layout)


def test_a_collator_that_normalizes_weights(pool):
    def collate(rows):
        return (batch := models.collate(rows)) | {"w": batch["w"] / batch["w"].sum()}

    assert_parity(pool, _of_rows(lambda losses, x: losses @ x["w"], _later, collator=collate, accumulation=2), "pp=2")


def test_numpy_draws_alike_on_all_ranks_on_the_exact_way(pool):
    case = _of_tokens(lambda losses, *_: numpy.random.beta(1, 1) * losses.sum(1).std())
    assert takes_exact_way(pool, case, "pp=2")


def test_a_loss_that_generates_in_a_pipeline(pool):
    assert_parity(pool, Case(subclass=with_loss(_on_what_it_generates)), "pp=2")


def test_predictions_need_no_loss_on_a_part_of_the_batch(pool):
    case = replace(NOT_ADDITIVE["the hardest rows"], predict=True, eval_data=models.samples([13] * 7))
    assert_parity(pool, case, "dp_replicate=2")


def _masking_at_random(rows):
    batch = models.collate(rows)
    return batch | {"labels": batch["labels"].where(torch.rand(batch["labels"].shape) < 0.7, -100)}


def test_dropout_and_a_random_collator_do_not_force_the_exact_way(pool):
    options = {"config": {"attention_dropout": 0.3}, "collator": _masking_at_random}
    case = _of_tokens(lambda losses, labelled, _: losses.sum() / labelled.sum(), **options)
    assert not takes_exact_way(pool, case, "dp_replicate=2")


def _recording(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    trainer.records.append(int(trainer.accelerator.gather_for_metrics(labelled.sum()).sum()))
    if dist.is_initialized() and dist.get_rank() == 0:
        trainer.logged += 1
    return losses.sum() / trainer.count if trainer.state.global_step < 1 else losses.sum(1).std(), outputs


def _records_and_warnings(layout, folder):
    trainer = Case(subclass=with_loss(_recording)).trainer(folder, layout and plugin_for(layout), num_train_epochs=2)
    trainer.records, trainer.logged, warnings = [], 0, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("hf_parallel").addHandler(handler)
    trainer.train()
    records, logged = list(trainer.records), trainer.logged
    trainer.evaluate()
    logging.getLogger("hf_parallel").removeHandler(handler)
    return records, logged, warnings


def test_the_exact_way_is_announced_once_and_trials_leave_no_records(pool, tmp_path):
    expected, *_ = _records_and_warnings(None, tmp_path)
    first, second = pool.run(2, _records_and_warnings, "dp_replicate=2", tmp_path)
    assert first[0] == second[0] == expected
    assert (first[1], second[1]) == (4, 0)
    assert ["slower, exact way" in warning for warning in first[2] + second[2]] == [True]


def _remembering_its_rank(base):
    class Remembering(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rank = dist.get_rank() if dist.is_initialized() else 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            queries, outputs = _pooled(model, inputs["input_ids"], inputs["attention_mask"])
            keys = _gather_with_gradient(self, queries.roll(1, 1), 0) if dist.is_initialized() else queries.roll(1, 1)
            loss = functional.cross_entropy(queries @ keys.T, torch.arange(len(queries)) + self.rank * len(queries))
            return (loss, outputs) if return_outputs else loss

    return Remembering


def test_a_loss_that_remembers_its_rank_runs_as_under_ddp(pool):
    rows = models.samples([9] * 8)
    assert_parity(pool, Case(subclass=_remembering_its_rank, train_data=rows, eval_data=rows), "dp_replicate=2")


class _Pairs(transformers.DefaultDataCollator):
    """All first halves, and then all second ones."""

    def __call__(self, rows):
        return models.collate([*rows, *({**row, "input_ids": row["input_ids"][::-1]} for row in rows)])


@pytest.mark.parametrize("layout", ["pp=2", "dp_replicate=2"])
def test_a_collator_that_orders_the_rows_makes_the_global_batch_itself(pool, layout):
    def preference(losses, labelled, trainer):
        chosen, rejected = losses.sum(1).chunk(2)
        return functional.softplus(0.1 * (chosen - rejected)).mean()

    assert_parity(pool, _of_tokens(preference, collator=_Pairs(), eval_data=models.samples([9, 5, 7, 8])), layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize(
    "name", ["a mean with unlabelled micro-batches", "rows with only a KL term", "a weight for each row"]
)
@pytest.mark.sampled(every_axis=False)
def test_rounding_in_bf16_does_not_force_the_exact_way(pool, name, layout):
    assert not takes_exact_way(pool, replace(ADDITIVE[name], args={"bf16": True}, accumulation=2), layout)


def test_the_hardest_half_is_found_out_in_bf16(pool):
    case = _of_tokens(
        lambda losses, *_: losses.sum(1).topk(max(len(losses) // 2, 1)).values.mean(), args={"bf16": True}
    )
    assert takes_exact_way(pool, case, "dp_replicate=2")
