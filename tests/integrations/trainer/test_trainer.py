"""Data, counts, evaluation, optimizers and precision under the Trainer."""

import random

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, IterableDataset

import hf_parallel
from hf_parallel.distributed.shard_spec import local
from tests.support import models
from tests.support.parity import (
    LENGTHS,
    Case,
    assert_blocks_match,
    assert_close,
    assert_parity,
    held_blocks,
    plugin_for,
    ranks_for,
    reference,
    refusal,
    saved_weights,
)

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
EQUALLY_LONG = models.samples([13] * 11)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


COUNTED = Case(
    train_data=EQUALLY_LONG, accumulation=2, args={"include_num_input_tokens_seen": "all", "num_train_epochs": 2}
)


@pytest.mark.parametrize("layout", [*AXES, "cp=2,pp=2,dp_replicate=2"])
@pytest.mark.sampled(every_axis=False)
def test_ranks_that_share_a_batch_count_it_once(pool, layout):
    expected = reference(COUNTED)["state"]
    assert expected.num_input_tokens_seen == 2 * 11 * 13
    for rank in assert_parity(pool, COUNTED, layout):
        for name in ("num_input_tokens_seen", "max_steps", "epoch", "total_flos"):
            assert getattr(rank["state"], name) == getattr(expected, name), name


def test_the_total_batch_size_counts_only_data_ranks(pool, tmp_path):
    def total():
        trainer = COUNTED.trainer(tmp_path, plugin_for("tp=2"))
        return trainer.get_total_train_batch_size(trainer.args)

    assert pool.run(4, total) == [8] * 4


DATA = {
    "one sample": Case(train_data=models.samples([9]), eval_data=models.samples([7])),
    "a datasets.Dataset": Case(
        train_data=datasets.Dataset.from_list(EQUALLY_LONG), args={"remove_unused_columns": True}
    ),
    "a stream": Case(train_data=Stream(EQUALLY_LONG[:9]), eval_data=Stream(EQUALLY_LONG[:5]), args={"max_steps": 4}),
    "drop_last": Case(accumulation=2, train_data=models.samples([9] * 14), args={"dataloader_drop_last": True}),
    "grouped by length": Case(batch=4, args={"train_sampling_strategy": "group_by_length"}),
    "loader workers": Case(args={"dataloader_num_workers": 2, "num_train_epochs": 2}),
}


@pytest.mark.parametrize("layout", ["dp_shard=2", "cp=2,dp_replicate=2"])
@pytest.mark.parametrize("name", DATA)
@pytest.mark.sampled("name")
def test_no_sample_is_used_twice_or_dropped(pool, name, layout):
    assert_parity(pool, DATA[name], layout)


def _batches_seen(draw, is_stream, workers, folder):
    def masking(rows):
        batch = models.collate(rows)
        batch["input_ids"][:, 0] = 4 + int(draw() * 60)
        return batch

    data = Stream(EQUALLY_LONG * 2) if is_stream else EQUALLY_LONG
    case = Case(collator=masking, train_data=data, args={"dataloader_num_workers": workers, "max_steps": 3})
    trainer, seen = case.trainer(folder, plugin_for("tp=2")), []
    trainer.model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["input_ids"].tolist()), with_kwargs=True
    )
    trainer.train()
    return seen


@pytest.mark.parametrize(("is_stream", "workers"), [(False, 0), (False, 2), (True, 2)])
@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), lambda: random.SystemRandom().random()], ids=["seeded", "unseeded"]
)
@pytest.mark.sweep
def test_ranks_of_one_replica_see_the_same_random_batches(pool, tmp_path, draw, is_stream, workers):
    seen = pool.run(4, _batches_seen, draw, is_stream, workers, tmp_path)
    assert seen[0] == seen[1] != seen[2] == seen[3]


@pytest.mark.parametrize("layout", ["cp=2", "dp_replicate=2"])
@pytest.mark.sweep
def test_samples_that_a_collator_joins_into_one_row_are_each_counted(pool, layout):
    assert_parity(pool, Case(collator=transformers.DataCollatorWithFlattening()), layout)


def test_a_loader_that_was_not_prepared_is_refused(pool):
    def loader(self):
        return DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)

    case = Case(subclass=lambda base: type("Custom", (base,), {"get_train_dataloader": loader}))
    assert "accelerator.prepare" in refusal(pool, case, "dp_replicate=2")


@pytest.mark.parametrize("layout", [*AXES, "dp_replicate=4", "pp=2,dp_shard=2"])
@pytest.mark.parametrize("lengths", [[13] * 7, LENGTHS[:5]], ids=["7 of 13", "ragged"])
@pytest.mark.sampled
def test_predictions_are_whole_and_in_order(pool, layout, lengths):
    # Logits at padding depend on how far each batch was padded, so they are blanked.
    def empty(logits, labels):
        return logits.masked_fill(labels[..., None] == -100, -100)

    def metrics(prediction):
        return {"rows": len(prediction.predictions), "losses": len(prediction.losses), "inputs": len(prediction.inputs)}

    case = Case(
        eval_data=models.samples(lengths),
        predict=True,
        args={"include_for_metrics": ["loss", "inputs"]},
        trainer_options=lambda model: {"compute_metrics": metrics, "preprocess_logits_for_metrics": empty},
    )
    for rank in assert_parity(pool, case, layout):
        assert {rank["prediction"].metrics[f"test_{name}"] for name in ("rows", "losses", "inputs")} == {len(lengths)}


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "tp=2,dp_shard=2"])
@pytest.mark.parametrize(
    "kind", [lambda p: torch.optim.SGD(p, 0.1, 0.9), lambda p: torch.optim.Adagrad(p, 0.1, 0, 0, 1.0)]
)
@pytest.mark.sampled(every_axis=False)
def test_an_optimizer_made_earlier_is_re_pointed(pool, layout, kind):
    assert_parity(pool, Case(trainer_options=lambda model: {"optimizers": (kind(model.parameters()), None)}), layout)


def test_an_optimizer_of_another_model_is_refused(pool):
    case = Case(trainer_options=lambda _: {"optimizers": (torch.optim.SGD(models.tiny_model().parameters()), None)})
    assert "not the model's" in refusal(pool, case, "tp=2")


def _resized(model):
    model.resize_token_embeddings(71, mean_resizing=False)
    return model


@pytest.mark.parametrize("layout", ["tp=2,dp_shard=2", "tp=2,pp=2,sequence_parallel=true", "tp=2", "cp=2"])
@pytest.mark.parametrize(
    "prepare",
    [
        models.with_lora,
        lambda model: models.with_lora(
            model, target_modules=["v_proj", "embed_tokens"], modules_to_save=["norm"], bias="all"
        ),
        lambda model: models.with_lora(model, use_dora=True, target_modules=["q_proj"]),
        _resized,
    ],
    ids=["LoRA", "LoRA with more", "DoRA", "resized"],
)
@pytest.mark.sweep
def test_changes_before_the_trainer_is_built(pool, layout, prepare):
    assert_parity(pool, Case(config={"attention_bias": True, "num_key_value_heads": 1}, prepare=prepare), layout)


def test_ranks_that_start_apart_take_the_weights_of_rank_zero(pool):
    def apart(model):
        model.lm_head.weight.data[40] += dist.get_rank() if dist.is_initialized() else 0
        return model

    assert_parity(pool, Case(prepare=apart), "tp=2,dp_replicate=2")


@pytest.mark.sweep
def test_one_process_builds_trainers_with_different_layouts(pool, tmp_path):
    def losses():
        trainers = [Case().trainer(tmp_path, plugin_for(layout)) for layout in AXES]
        with pytest.raises(ValueError, match="sharded already"):
            Case().trainer(tmp_path, plugin_for(AXES[1]), model=trainers[0].model)
        again = Case().trainer(tmp_path, plugin_for(AXES[0]), model=trainers[0].model)
        return [trainer.evaluate()["eval_loss"] for trainer in (*trainers, again)]

    assert_close(pool.run(2, losses)[0], [Case().trainer(tmp_path).evaluate()["eval_loss"]] * 6, "losses")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, folder: model.model.save_pretrained(folder), "a part of a sharded model"),
        (lambda model, folder: models.with_lora(model).merge_and_unload().model.save_pretrained(folder), "a part of"),
        (lambda model, folder: model.save_pretrained(folder, state_dict=model.state_dict()), "one rank's shards"),
        (lambda model, folder: model.save_pretrained(folder, variant="fp32"), "variant"),
        (lambda model, folder: Case().trainer(folder, plugin_for("tp=2"), models.with_lora(model)), "wraps one"),
        (lambda model, folder: Case().trainer(folder, plugin_for("tp=2"), _resized(model)), "added or resized"),
    ],
)
def test_what_would_take_shards_for_the_whole_model_is_refused(pool, tmp_path, misuse, message):
    assert message in pool.refusal(2, lambda: misuse(Case().trainer(tmp_path, plugin_for("tp=2")).model, tmp_path))
    assert not saved_weights(tmp_path)


def test_a_model_whose_dtype_was_changed_is_saved_in_the_new_one(pool, tmp_path):
    pool.run(2, lambda: Case().trainer(tmp_path, plugin_for("tp=2")).model.bfloat16().save_pretrained(tmp_path))
    torch.testing.assert_close(saved_weights(tmp_path), models.tiny_model().bfloat16().state_dict(), rtol=0, atol=0)


def test_where_weights_are_whole_adapters_can_be_merged_after_training(pool, tmp_path):
    def merged(layout):
        trainer = Case(prepare=models.with_lora).trainer(tmp_path / str(layout), layout and plugin_for(layout))
        trainer.train()
        trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()

    merged(None)
    pool.run(2, merged, "dp_replicate=2")
    torch.testing.assert_close(saved_weights(tmp_path / "dp_replicate=2"), saved_weights(tmp_path / "None"))


def test_model_init(pool, tmp_path):
    def loss(plugin=None):
        args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, max_steps=2, save_strategy="no")
        options = {
            "model_init": lambda: models.tiny_model(),
            "train_dataset": EQUALLY_LONG,
            "data_collator": models.collate,
        }
        return hf_parallel.Trainer(args=args, parallel_plugin=plugin, **options).train().training_loss

    assert_close(pool.run(2, lambda: loss(plugin_for("tp=2"))), [loss()] * 2, "loss")


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "dp_shard=2"])
def test_the_model_can_still_be_called_and_saved_directly(pool, tmp_path, layout):
    prompt = torch.tensor([[5, 6, 7]])

    def use():
        model = Case().trainer(tmp_path, plugin_for(layout)).model
        generated = model.generate(prompt, max_new_tokens=4, do_sample=False)
        model.save_pretrained(tmp_path / "direct", max_shard_size="20KB")
        return generated.tolist()

    expected = models.tiny_model()
    assert pool.run(2, use) == [expected.generate(prompt, max_new_tokens=4, do_sample=False).tolist()] * 2
    assert len(list((tmp_path / "direct").glob("*.safetensors"))) > 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "direct")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def _first_step_in_bf16(layout, folder):
    trainer = Case(args={"bf16": True, "max_steps": 1}).trainer(folder, layout and plugin_for(layout))
    trainer.train()
    return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("layout", ["tp=2,cp=2,sequence_parallel=true", "pp=2,dp_shard=2"])
@pytest.mark.sweep
def test_bf16_mixed_precision_agrees_to_its_own_rounding(pool, tmp_path, layout):
    (expected,) = pool.run(1, _first_step_in_bf16, None, tmp_path)
    for actual in pool.run(4, _first_step_in_bf16, layout, tmp_path):
        assert actual == pytest.approx(expected, rel=2**-6)


def with_scaler(trainer):
    """Accelerate makes no scaler on a CPU, so this sets one up as it would on a GPU."""
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu")
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)  # for stock
    return trainer


def _overflow_in_the_first_step(layout, prepare, folder):
    case = Case(prepare=prepare, args={"max_grad_norm": 1.0})
    trainer = with_scaler(case.trainer(folder, layout and plugin_for(layout)))
    stock_step = trainer.training_step

    def training_step(*args):
        loss = stock_step(*args)
        gradients = [parameter.grad for parameter in trainer.model.parameters() if parameter.grad is not None]
        if trainer.state.global_step == 0 and (not layout or dist.get_rank() == 1):
            local(gradients[-1]).view(-1)[0] = torch.inf
        return loss

    trainer.training_step = training_step
    trainer.train()
    return held_blocks(trainer), trainer.accelerator.scaler.get_scale()


def _only_the_first_block(model):
    model.requires_grad_(False).model.layers[0].requires_grad_(True)
    return model


@pytest.mark.parametrize(
    ("layout", "prepare"),
    [*((axis, lambda model: model) for axis in AXES), ("pp=2,pp_schedule=1f1b", _only_the_first_block)],
)
@pytest.mark.sampled
def test_an_infinite_gradient_on_one_rank_makes_all_skip_the_step(pool, tmp_path, layout, prepare):
    ((expected, scale),) = pool.run(1, _overflow_in_the_first_step, None, prepare, tmp_path)
    weights, scales = zip(
        *pool.run(ranks_for(layout), _overflow_in_the_first_step, layout, prepare, tmp_path), strict=True
    )
    assert set(scales) == {scale} == {2.0**15}
    assert_blocks_match(weights, expected, "weight")


def test_without_a_plugin_it_is_the_stock_trainer(tmp_path):
    trainer = Case(subclass=lambda _: hf_parallel.Trainer).trainer(tmp_path)
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(saved_weights(tmp_path), reference(Case())["saved"], rtol=0, atol=0)
