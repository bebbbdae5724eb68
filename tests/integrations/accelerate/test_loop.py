"""A hand-written Accelerate loop equals the same loop in plain torch."""

import pytest
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from tests.support import models
from tests.support.parity import LENGTHS, assert_close, data_ranks, plugin_for, ranks_for, saved_weights
from tests.tensor_parallel.test_dropout import with_dropout

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
TRAIN, HELD_OUT = models.samples([*LENGTHS, *LENGTHS[:6]]), models.samples([13] * 5, seed=1)


def _own_loss(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.1)


def _optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def _in_plain_torch(own_loss):
    model, figures = models.tiny_model().train(), []
    optimizer, scheduler = _optimizer(model)
    for batch in DataLoader(TRAIN, 8, collate_fn=models.collate):
        loss = _own_loss(model, batch) if own_loss else model(**batch).loss
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0).item()]
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    outputs = [model.eval()(**batch) for batch in DataLoader(HELD_OUT, 4, collate_fn=models.collate)]
    logits = torch.cat([output.logits.detach() for output in outputs])
    return [*figures, *(output.loss.item() for output in outputs)], logits, model.state_dict()


def _with_a_plugin(layout, folder, own_loss=False, resume=False, **config):
    plugin, model, figures = plugin_for(layout), models.tiny_model(**config).train(), []
    ranks = data_ranks(plugin, torch.distributed.get_world_size())
    accelerator = Accelerator(gradient_accumulation_steps=2)
    loop = plugin.prepare(accelerator, model)
    optimizer, scheduler, train, held_out = accelerator.prepare(
        *_optimizer(model), *(DataLoader(rows, 4 // ranks, collate_fn=models.collate) for rows in (TRAIN, HELD_OUT))
    )
    if resume:
        accelerator.load_state(folder / "state")
        train = accelerator.skip_first_batches(train, 2)
    for step, window in enumerate(loop.windows(train)):
        loss = loop.backward(list(map(dict, window)), (lambda batch: _own_loss(model, batch)) if own_loss else None)
        figures += [loss.item(), accelerator.clip_grad_norm_(model.parameters(), 2.0).item()]
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step == 0 and not resume:
            accelerator.save_state(folder / "state")
    model.eval()
    logits = []
    for batch in held_out:
        loss, mine = loop.evaluate(dict(batch), with_logits=True)
        figures.append(loss.item())
        logits.append(accelerator.gather_for_metrics(mine))
    accelerator.save_model(model, folder)
    return figures, torch.cat(logits)


def _assert_same(ranks, folder, expected, first=0):
    figures, logits, weights = expected
    for their_figures, their_logits in ranks:
        assert their_figures == pytest.approx(figures[first:], rel=1e-4)
        assert_close(their_logits, logits, "logits")
    for name, tensor in weights.items():
        assert_close(saved_weights(folder)[name], tensor, name)


@pytest.mark.parametrize("layout", ["tp=2,cp=2", "pp=2,dp_shard=2"])
def test_training_evaluating_and_resuming_on_another_layout(pool, tmp_path, layout):
    expected = _in_plain_torch(own_loss=False)
    _assert_same(pool.run(ranks_for(layout), _with_a_plugin, layout, tmp_path), tmp_path, expected)
    _assert_same(pool.run(2, _with_a_plugin, "pp=2", tmp_path, resume=True), tmp_path, expected, first=2)


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", AXES)
def test_a_loss_function(pool, tmp_path, layout):
    _assert_same(pool.run(2, _with_a_plugin, layout, tmp_path, True), tmp_path, _in_plain_torch(own_loss=True))


def test_dropout_goes_on_as_it_would_have(pool, tmp_path):
    dropout = with_dropout("llama", 0.3)
    (whole, _), _ = pool.run(2, _with_a_plugin, "tp=2", tmp_path, **dropout)
    (resumed, _), _ = pool.run(2, _with_a_plugin, "tp=2", tmp_path, resume=True, **dropout)
    assert resumed == whole[2:]


def test_gathering_gives_each_sample_once_whatever_computed_it(pool):
    def gathered():
        accelerator = Accelerator()
        plugin_for("dp_replicate=2").prepare(accelerator, models.tiny_model())
        loader = accelerator.prepare(DataLoader([{"id": number} for number in range(5)], 2))
        passes = [[accelerator.gather_for_metrics(batch["id"]) for batch in loader] for _ in range(2)]
        return [torch.cat(each).tolist() for each in passes]

    assert pool.run(2, gathered) == [[[0, 1, 2, 3, 4]] * 2] * 2


def _batch():
    return models.collate(TRAIN[:2])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda loop, accelerator, model: accelerator.backward(model(**_batch()).loss), "loop.backward"),
        (lambda loop, accelerator, model: accelerator.accumulate(model), "all accumulation steps"),
        (lambda loop, accelerator, model: loop.backward(_batch()), "a list of batches"),
        (lambda loop, accelerator, model: next(loop.windows(DataLoader(TRAIN))), "accelerator.prepare"),
        (lambda loop, accelerator, model: accelerator.get_state_dict(model), "only shards"),
        (lambda loop, accelerator, model: plugin_for("tp=2").prepare(accelerator, model), "prepared something"),
        (lambda loop, accelerator, model: accelerator.prepare(_optimizer(models.tiny_model())[0]), "not the model's"),
    ],
)
def test_what_would_go_wrong_silently_is_refused(pool, misuse, message):
    def run():
        accelerator, model = Accelerator(), models.tiny_model()
        misuse(plugin_for("tp=2").prepare(accelerator, model), accelerator, model)

    assert message in pool.refusal(2, run)


def _clipped_by_torch(layout, choose):
    accelerator, model = Accelerator(), models.tiny_model()
    loop = plugin_for(layout).prepare(accelerator, model)
    loop.backward([_batch()])
    whole = accelerator.clip_grad_norm_(model.parameters(), float("inf"))
    norm = clip_grad_norm_(choose(model), 1e-3)
    return float(whole), float(getattr(norm, "full_tensor", norm.clone)())


@pytest.mark.parametrize("layout", ["tp=2", "pp=2"])
def test_torchs_own_clipping_is_refused_where_it_would_see_a_share(pool, layout):
    assert "accelerator.clip_grad_norm_" in pool.refusal(2, _clipped_by_torch, layout, torch.nn.Module.parameters)
    for whole, of_one in pool.run(2, _clipped_by_torch, layout, lambda model: min(model.parameters(), key=torch.numel)):
        assert 0 < of_one < whole


def _clipped_between_two_optimizers(layout):
    accelerator, model = Accelerator(), models.tiny_model()
    loop = plugin_for(layout).prepare(accelerator, model)
    groups = [[parameter for parameter in model.parameters() if parameter.ndim == ndim] for ndim in (1, 2)]
    first, second = accelerator.prepare(*(torch.optim.SGD(group, 0.1) for group in groups))
    loop.backward([_batch()])
    first.step()
    with pytest.raises(ValueError, match="one rank's share"):
        clip_grad_norm_(model.parameters(), 1e-3)
    second.step()


@pytest.mark.parametrize("layout", ["tp=2", "pp=2"])
def test_also_after_the_first_of_two_optimizers_has_stepped(pool, layout):
    pool.run(2, _clipped_between_two_optimizers, layout)


@pytest.mark.parametrize("layout", ["cp=2", "dp_shard=2"])
def test_and_is_right_elsewhere(pool, layout):
    for whole, by_torch in pool.run(2, _clipped_by_torch, layout, torch.nn.Module.parameters):
        assert by_torch == pytest.approx(whole, rel=1e-4)
