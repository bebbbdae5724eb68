"""`copy.deepcopy` of a prepared model gives a model of its own: an average of the weights, or a teacher."""

from copy import deepcopy

import pytest
import torch
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.engine.test_grad_hooks import LAYOUTS
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, ranks_for, saved_weights

PROMPT = torch.tensor([[5, 6, 7]])
CASES = {
    "tied": Case(config={"tie_word_embeddings": True}),
    "LoRA": Case(prepare=models.with_lora),
    "gpt2": Case("gpt2"),
}


def _averaged(case, layout, folder):
    plugin = layout and plugin_for(layout)
    trainer = case.trainer(folder, plugin)
    averages = [AveragedModel(trainer.model)]

    class Updating(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            averages.append(AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)))

        def on_step_end(self, args, state, control, model, **kwargs):
            for average in averages:
                average.update_parameters(model)

    trainer.add_callback(Updating())
    trainer.train()
    swa, ema = (average.eval() for average in averages)
    with torch.no_grad():
        figures = [swa(PROMPT).logits, ema.module.generate(PROMPT, max_new_tokens=2, do_sample=False)]
    if trainer.is_world_process_zero() or trainer._parallel.weights.is_spread:
        ema.module.save_pretrained(folder / "ema")
    figures += [case.trainer(folder, plugin, ema.module).evaluate()["eval_loss"], trainer.evaluate()["eval_loss"]]
    trainer.model.load_state_dict(swa.module.state_dict())
    return [*figures, trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every_axis=False)
def test_an_average_is_updated_evaluated_and_saved(pool, tmp_path, layout, name):
    if name == "gpt2" and layout == "tp=4":
        layout = "tp=3"  # It has three heads.
    expected = _averaged(CASES[name], None, tmp_path / "alone")
    for figures in pool.run(ranks_for(layout), _averaged, CASES[name], layout, tmp_path):
        for actual, wanted in zip(figures, expected, strict=True):
            assert_close(actual, wanted, "figure")
    saved, wanted = saved_weights(tmp_path / "ema"), saved_weights(tmp_path / "alone" / "ema")
    assert saved.keys() == wanted.keys() and saved
    for key, tensor in wanted.items():
        assert_close(saved[key], tensor, key)


def _loss_of_a_copy(family, layout, folder):
    case, plugin = Case(family), layout and plugin_for(layout)
    return case.trainer(folder, plugin, deepcopy(case.trainer(folder, plugin).model)).train().training_loss


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("t5", "tp=2"), ("t5", "pp=2"), ("bert", "pp=2"), ("llava", "dp_shard=2"), ("llava", "pp=2")),
        *(("gpt_bigcode", "tp=2"), ("mixtral", "tp=2"), ("llama", "tp=2,sequence_parallel=true")),
    ],
)
@pytest.mark.sweep
def test_a_copy_can_be_trained(pool, tmp_path, family, layout):
    expected = _loss_of_a_copy(family, None, tmp_path)
    assert_close(pool.run(2, _loss_of_a_copy, family, layout, tmp_path), [expected] * 2, "loss")


def _with_a_teacher(trainer_class):
    class Distilling(trainer_class):
        def __init__(self, **options):
            super().__init__(**options)
            self.teacher = deepcopy(self.model).eval().requires_grad_(False)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            taught = self.teacher(inputs["input_ids"], inputs["attention_mask"]).logits
            outputs = model(inputs["input_ids"], inputs["attention_mask"])
            loss = (outputs.logits - taught / 2)[:, :5].square().mean()
            return (loss, outputs) if return_outputs else loss

    return Distilling


DISTILLING = Case(subclass=_with_a_teacher)


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"])
@pytest.mark.sampled(every_axis=False)
def test_a_copy_as_a_teacher(pool, layout):
    assert_parity(pool, DISTILLING, layout)


def test_a_part_cannot_be_copied(pool, tmp_path):
    message = pool.refusal(2, lambda: deepcopy(Case().trainer(tmp_path, plugin_for("dp_shard=2")).model.model))
    assert "Copy the whole model" in message


def _copy_after_the_original_has_changed(layout, folder):
    trainer = Case(args={"bf16": True}).trainer(folder, plugin_for(layout))
    trainer.evaluate()  # Accelerate now has its autocast around the model.
    copied = deepcopy(trainer.model)
    with torch.no_grad():
        before = copied(PROMPT).logits
    trainer.train()
    with torch.no_grad():
        assert torch.equal(before, copied(PROMPT).logits) and not torch.equal(before, trainer.model(PROMPT).logits)


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sampled(every_axis=False)
def test_under_mixed_precision_a_copy_has_its_own_weights(pool, tmp_path, layout):
    pool.run(2, _copy_after_the_original_has_changed, layout, tmp_path)
