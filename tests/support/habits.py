"""Losses as people write them: those that weights can split, and those that need the whole global batch."""

import math
import os

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch.nn import functional

from tests.support import models
from tests.support.losses import IN_ORDER, data_with, token_losses, with_loss
from tests.support.parity import Case

CLASSES = torch.tensor([1.0, 5.0])


def weighted_rows(trainer, model, inputs):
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


def class_weights_by_hand(trainer, model, inputs):
    outputs, weights = model(inputs["input_ids"], inputs["attention_mask"]), CLASSES[inputs["labels"]]
    losses = -outputs.logits.log_softmax(-1).gather(1, inputs["labels"][:, None])[:, 0]
    return (losses * weights).sum() / weights.sum(), outputs


def pooled(model, tokens, mask):
    outputs = model(tokens, mask)
    return functional.normalize((outputs.logits * mask[..., None]).sum(1), dim=-1), outputs


def _in_batch_negatives(gather):
    def loss(trainer, model, inputs):
        rank = dist.get_rank() if dist.is_initialized() else 0
        queries, outputs = pooled(model, inputs["input_ids"], inputs["attention_mask"])
        keys, _ = pooled(model, inputs["input_ids"] // 2, inputs["attention_mask"])
        keys = gather(trainer, keys, rank) if dist.is_initialized() else keys
        return functional.cross_entropy(5 * queries @ keys.T, torch.arange(len(queries)) + rank * len(queries)), outputs

    return Case(subclass=with_loss(loss))


def gather_with_gradient(trainer, keys, rank):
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


def of_tokens(function, **options):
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


def of_rows(function, columns=lambda number, row: {}, rows=16, **options):
    def loss(trainer, model, inputs):
        outputs = model(inputs["input_ids"], inputs["attention_mask"])
        return function(functional.cross_entropy(outputs.logits, inputs["labels"], reduction="none"), inputs), outputs

    data = data_with(columns, "SequenceClassification", [9] * rows)
    return Case(head="SequenceClassification", subclass=with_loss(loss), args=IN_ORDER, **data, **options)


def _balanced(losses, inputs):
    return (losses * (len(losses) / torch.bincount(inputs["labels"]).clamp(min=1))[inputs["labels"]]).mean()


def _two_tasks(losses, inputs):
    is_rare = inputs["w"] > 1
    return sum((losses * task).sum() / task.sum().clamp(min=1) for task in (is_rare, ~is_rare))


def heavier_later(number, row):
    return {"w": 5.0 if number in (10, 11, 13) else 1.0}


def _calling_again_for_some(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    if (chosen := inputs["attention_mask"].sum(1) == 23).any():
        return losses.sum() / labelled.sum() - model(inputs["input_ids"][chosen]).logits.mean(), outputs
    return losses.sum() / labelled.sum(), outputs


def _each_task_that_is_there(losses, inputs):
    return sum(losses[chosen].mean() for task in range(2) if (chosen := inputs["task"] == task).any())


def _by_its_arguments(losses, labelled, trainer):
    args, ranks = trainer.args, int(os.environ.get("WORLD_SIZE", 1))
    rows = args.per_device_train_batch_size if trainer.model.training else args.per_device_eval_batch_size
    return losses.sum() * ranks / (10 * rows * args.gradient_accumulation_steps)


def _missing_late(number, row):
    return {"y": math.nan if number in (24, 25, 26) else 1.0}


def _with_records(model):
    model.calls = 0
    model.register_buffer("centre", torch.zeros(2), persistent=False)
    return model


def _annealed_and_centred(trainer, model, inputs):
    outputs = model(**inputs)
    model.calls += model.training
    loss = outputs.loss + model.calls / 20 * (outputs.logits - model.centre.clone()).square().mean()
    if model.training:
        model.centre.lerp_(_all_reduced(trainer, outputs.logits.detach().mean(0)) / _world_size(), 0.5)
    return loss, outputs


class _TwoHeads(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body, self.heads = model.model, torch.nn.ModuleDict({task: torch.nn.Linear(24, 2) for task in "01"})

    def forward(self, input_ids, attention_mask, labels, task):
        pooled, losses = self.body(input_ids, attention_mask).last_hidden_state[:, -1], []
        for name in map(str, sorted(set(task.numpy()))):
            chosen = task == int(name)
            losses.append(functional.cross_entropy(self.heads[name](pooled[chosen]), labels[chosen]))
        return {"loss": sum(losses)}


# Weights can split these.
ADDITIVE = {
    "a weight for each row": Case(
        head="SequenceClassification",
        subclass=with_loss(weighted_rows),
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
    "sizes from the arguments": of_tokens(_by_its_arguments, accumulation=2),
    "labels edited in place": Case(subclass=with_loss(_editing_its_labels)),
    "weights that add up to 1": of_rows(lambda losses, x: (losses * (x["w"] / x["w"].sum())).sum(), heavier_later),
    "ignore_index": Case(subclass=with_loss(_ignoring_padding), collator=_labels_padded_like_tokens),
    "another mean from step 2": of_tokens(
        lambda losses, labelled, trainer: losses.sum() / (len(losses) if trainer.state.global_step else labelled.sum())
    ),
    "a mean with unlabelled micro-batches": of_tokens(
        lambda losses, labelled, _: losses.sum() / labelled.sum(),
        args=IN_ORDER,
        train_data=data_with(_unlabelled_half)["train_data"],
    ),
}
NOT_ADDITIVE = {
    "class weights by hand": Case(head="SequenceClassification", subclass=with_loss(class_weights_by_hand)),
    "classes balanced in the batch": of_rows(_balanced, lambda number, row: {"labels": int(number % 8 > 5)}),
    "a rare task": of_rows(_two_tasks, heavier_later),
    "one task in each micro-batch": of_rows(
        _each_task_that_is_there, lambda number, row: {"task": int(number % 8 in (2, 3))}, accumulation=4
    ),
    "one head in each micro-batch": Case(
        head="SequenceClassification",
        prepare=_TwoHeads,
        accumulation=4,
        args=IN_ORDER,
        **data_with(lambda number, row: {"task": int(number % 8 in (2, 3))}, "SequenceClassification", [9] * 16),
    ),
    "records on the model": Case(
        head="SequenceClassification", prepare=_with_records, subclass=with_loss(_annealed_and_centred)
    ),
    "a nanmean with late gaps": of_rows(
        lambda losses, x: losses.where(~x["y"].isnan(), math.nan).nanmean(), _missing_late, rows=32
    ),
    "a second call for some rows": Case(subclass=with_loss(_calling_again_for_some)),
    "gathered negatives": _in_batch_negatives(gather_with_gradient),
    "gathered negatives put back": _in_batch_negatives(_gather_and_put_back),
    "negatives from the accelerator": _in_batch_negatives(_gather_by_accelerator),
    "a root of a mean": of_tokens(lambda losses, labelled, _: (losses.sum() / labelled.sum()).sqrt()),
    "hard examples": of_tokens(lambda losses, labelled, _: losses[losses > 4.5].mean()),
    "the hardest rows": of_tokens(lambda losses, *_: losses.sum(1).topk(3).values.mean() / 10),
    "a mean over the padding too": of_tokens(lambda losses, labelled, _: losses.mean()),
    "a faint term across rows": of_tokens(
        lambda losses, labelled, _: losses.sum() / labelled.sum() + 1e-4 * losses.sum(1).logsumexp(0)
    ),
    "across rows from step 2": of_tokens(
        lambda losses, labelled, trainer: losses.sum(1).std() if trainer.state.global_step else losses.sum() / 100,
        eval_data=models.samples([9, 5, 7, 8]),
    ),
}
ADAPTER_OFF = Case(prepare=models.with_lora, subclass=with_loss(_against_the_base_model))
