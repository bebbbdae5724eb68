from collections import Counter

import pytest
import torch

from tests.support import models
from tests.support.losses import with_loss
from tests.support.parity import Case, assert_close, assert_parity, plugin_for

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zbv", "dualpipev"]
BOTH = ["pp=2,pp_schedule=1f1b", "pp=2,pp_schedule=zbv"]
TIED = {"tie_word_embeddings": True}
# Windows of 4, 4 and 1 rows, in batches whose lengths all differ.
RAGGED = Case(config=TIED, batch=4, accumulation=2, train_data=models.samples([16, 9, 23, 16, 5, 7, 30, 4, 11]))
IN_ORDER = {"train_sampling_strategy": "sequential"}
_ROWS = models.samples([16, 9, 23, 16, 5, 7, 30, 4, 11, 8, 13])
_ROWS[2]["labels"] = [-100] * 23
LONG_AND_RAGGED = {
    tied: Case(
        config={"tie_word_embeddings": tied, "num_hidden_layers": 9},
        batch=10,
        accumulation=2,
        train_data=_ROWS,
        args=IN_ORDER,
        predict=True,
    )
    for tied in (True, False)
}


def _frozen_but(*trained):
    def prepare(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(any(part in name for part in trained))
        return model

    return prepare


FROZEN_AND_CHECKPOINTED = Case(prepare=_frozen_but("layers.3", "lm_head"), args={"activation_checkpointing": True})


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.sampled
def test_changing_lengths_short_global_batches_and_microbatches_without_labels(pool, schedule, size, tied):
    assert_parity(pool, LONG_AND_RAGGED[tied], f"pp={size},pp_schedule={schedule}")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("others", ["dp_shard=2", "tp=2", "tp=2,sequence_parallel=true", "cp=2"])
@pytest.mark.parametrize("case", [RAGGED, FROZEN_AND_CHECKPOINTED], ids=["plain", "frozen and checkpointed"])
@pytest.mark.sampled("schedule")
def test_each_schedule_with_each_axis(pool, case, schedule, others):
    assert_parity(pool, case, f"pp=2,pp_schedule={schedule},{others}")


def test_one_schedule_step_covers_the_global_batch_and_nothing_is_padded(pool, tmp_path):
    def events():
        case = Case(batch=4, accumulation=4, train_data=models.samples([16, 9, 23, 5]), args=IN_ORDER)
        trainer, seen = case.trainer(tmp_path, plugin_for(BOTH[0])), []
        layer = next(module for name, module in trainer.model.named_modules() if name.endswith("mlp"))
        layer.register_forward_hook(lambda _, args, output: seen.append(output.shape[1]))
        layer.register_full_backward_hook(lambda _, __, gradients: seen.append(-gradients[0].shape[1]))
        trainer.train()
        return seen

    last, first = pool.run(2, events)
    assert (first, last) == ([16, 9, -16, 23, -9, 5, -23, -5], [16, -16, 9, -9, 23, -23, 5, -5])


@pytest.mark.parametrize("schedule", ["1f1b", "zbv", "dualpipev"])
def test_a_checkpointed_block_is_recomputed_once(pool, tmp_path, schedule):
    def calls():
        case = Case(args={"activation_checkpointing": True, "max_steps": 1})
        trainer, seen = case.trainer(tmp_path, plugin_for(f"pp=2,pp_schedule={schedule}")), Counter()
        for name, module in trainer.model.named_modules():
            if name.endswith("mlp"):
                module.register_forward_pre_hook(lambda *_, name=name: seen.update([name]))
        trainer.train()
        return [*seen.values()]

    assert pool.run(2, calls) == [[2 * 8] * 2] * 2


@pytest.mark.parametrize("layout", ["pp=2,num_microbatches=3", "num_microbatches=3", "dp_shard=2,num_microbatches=3"])
def test_a_given_number_of_microbatches(pool, layout):
    assert_parity(pool, Case(), layout)


@pytest.mark.parametrize("layout", [*BOTH, "pp=2,pp_schedule=1f1b,dp_shard=2", "pp=2,pp_schedule=zbv,dp_shard=2"])
@pytest.mark.parametrize(
    "prepare",
    [
        _frozen_but("layers.3", "lm_head"),
        _frozen_but("embed_tokens"),
        lambda model: models.with_lora(model, layers_to_transform=[3], target_modules=["q_proj", "down_proj"]),
    ],
    ids=["first stage frozen", "last stage frozen", "LoRA on the last block"],
)
@pytest.mark.sampled
def test_frozen_stages(pool, layout, prepare):
    assert_parity(pool, Case(prepare=prepare), layout)


@pytest.mark.parametrize("layout", BOTH)
@pytest.mark.parametrize("family", ["gemma2", "granite"])
@pytest.mark.sampled(every_axis=False)
def test_scales_caps_and_masks_stay_in_place(pool, family, layout):
    kinds = {"layer_types": (["sliding_attention", "full_attention"] * 3)[:5]} if family == "gemma2" else {}
    ranks = assert_parity(pool, Case(family, config={"num_hidden_layers": 5, **kinds}), layout)
    if "1f1b" in layout:
        assert next(name for name in ranks[0]["shapes"] if "layers" in name).startswith("model.layers.3.")


@pytest.mark.parametrize(
    "layout", [*BOTH, "pp=2,pp_schedule=zbv,dp_shard=2", "pp=2,tp=2,sequence_parallel=true", "pp=2,cp=2"]
)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.sampled(every_axis=False)
def test_activation_checkpointing(pool, layout, reentrant):
    options = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_parity(pool, Case(config=TIED, accumulation=2, args=options), layout)


def _modes(layout, folder):
    trainer = RAGGED.trainer(folder, layout and plugin_for(layout))
    seen = [trainer.evaluate()["eval_loss"], trainer.train().training_loss]
    predictions = trainer.predict(models.samples([13] * 7)).predictions
    return [*seen, trainer.train().training_loss], predictions


@pytest.mark.parametrize(("layout", "ranks"), [(BOTH[0], 2), (BOTH[1], 2), ("pp=2,pp_schedule=zbv,dp_shard=2", 4)])
@pytest.mark.sampled(every_axis=False)
def test_evaluate_train_predict_train(pool, tmp_path, layout, ranks):
    expected = _modes(None, tmp_path)
    for result in pool.run(ranks, _modes, layout, tmp_path):
        assert_close(result[0], expected[0], "losses")
        assert_close(result[1], expected[1], "predictions")


@pytest.mark.parametrize(("family", "layout"), [("llama", "pp=2,pp_schedule=1f1b"), ("t5", "pp=4")])
def test_tied_copies_stay_equal_under_adamw(pool, tmp_path, family, layout):
    def embedding():
        case = Case(
            family, config=TIED, args={"optim": "adamw_torch_fused", "num_train_epochs": 4, "max_grad_norm": 1.0}
        )
        trainer = case.trainer(tmp_path, plugin_for(layout))
        trainer.train()
        weight = trainer.model.get_input_embeddings().weight
        return weight.detach() if isinstance(weight, torch.nn.Parameter) else None

    first, *others = (weight for weight in pool.run(4, embedding) if weight is not None)
    assert len(others) >= 2
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("layout", BOTH)
def test_a_loss_that_calls_the_model_twice(pool, layout):
    def twice(trainer, model, inputs):
        return model(**inputs).loss + (outputs := model(**inputs)).loss, outputs

    assert_parity(pool, Case(subclass=with_loss(twice)), layout)


@pytest.mark.parametrize("layout", BOTH)
@pytest.mark.sweep
def test_a_loss_that_reshapes_the_batch(pool, layout):
    def shortening(trainer, model, inputs):
        return (outputs := model(**{name: value[:, :5] for name, value in inputs.items()})).loss, outputs

    assert_parity(pool, Case(subclass=with_loss(shortening), eval_data=models.samples([9] * 4)), layout)


def test_an_added_layer_that_runs_before_the_blocks(pool):
    def prepare(model):
        model.extra = torch.nn.Linear(24, 24)
        model.model.embed_tokens.register_forward_hook(lambda _, args, output: model.extra(output))
        return model

    assert_parity(pool, Case(prepare=prepare), BOTH[0])


def test_calling_a_stage_directly_is_refused(pool, tmp_path):
    def call():
        Case().trainer(tmp_path, plugin_for("pp=2")).model(torch.ones(1, 3, dtype=torch.long))

    assert "only the Trainer or `loop.backward` can train" in pool.refusal(2, call)
