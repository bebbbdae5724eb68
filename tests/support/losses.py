"""Trainers with losses of their own, and a view of the way that each took."""

import tempfile

from torch.nn.functional import cross_entropy

from tests.support import models
from tests.support.parity import LENGTHS, assert_parity, plugin_for, ranks_for

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
IN_ORDER = {"train_sampling_strategy": "sequential"}


def with_loss(function):
    """A Trainer subclass whose `compute_loss` is `function(trainer, model, inputs)`, giving the loss and outputs.

    `trainer.count` is `num_items_in_batch`.
    """

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.count = num_items_in_batch
        loss, outputs = function(self, model, dict(inputs))
        return (loss, outputs) if return_outputs else loss

    return lambda base: type("Custom", (base,), {"compute_loss": compute_loss})


def token_losses(model, inputs, **options):
    """Each token's loss, where there is a label, and the model's outputs."""
    outputs, labels = (
        model(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options),
        inputs["labels"][:, 1:],
    )
    return cross_entropy(outputs.logits[:, :-1].mT, labels, reduction="none"), labels != -100, outputs


def rows_with(columns, head="CausalLM", lengths=LENGTHS):
    """`columns(number, row)` gives what each row gains. A column that is None is dropped."""
    rows = (row | columns(number, row) for number, row in enumerate(models.samples(lengths, head)))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def data_with(*args, **kwargs):
    rows = rows_with(*args, **kwargs)
    return {"train_data": rows, "eval_data": rows[:7]}


def _is_exact(case, layout, folder):
    trainer = case.trainer(folder, plugin_for(layout))
    trainer.train()
    return trainer._parallel_notes.engine.is_exact


def takes_exact_way(pool, case, layout):
    with tempfile.TemporaryDirectory() as folder:
        (answer,) = set(pool.run(ranks_for(layout), _is_exact, case, layout, folder))
    return answer


def assert_parity_by_weights(pool, case, layout):
    assert_parity(pool, case, layout)
    assert not takes_exact_way(pool, case, layout)
