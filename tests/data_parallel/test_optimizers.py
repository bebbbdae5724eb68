"""Any optimizer gives one process's update, on any layout and after resuming on another."""

import json
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import transformers

from hf_parallel.data_parallel.optimizer_trial import Reach, try_optimizer
from hf_parallel.distributed.shard_spec import local
from hf_parallel.utils.optimizer_references import state_tables
from hf_parallel.utils.pytree import tensors_in
from tests.checkpoint.test_checkpoint import ADAMW, ALONE, STOCK, assert_resumes, train
from tests.support import models, optimizers
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, refusal, saved_weights
from tests.support.pool import RankFailure

ZERO = ",shard_optimizer=true"
STEPS = {"max_steps": 3, "lr_scheduler_type": "linear", "warmup_steps": 1, "max_grad_norm": 1.0}
TIED = {"tie_word_embeddings": True, "num_key_value_heads": 1}
# Matrices of 4096 values and more, which 8-bit optimizers quantize.
WIDE = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 72}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def sweep(*values, needs=None):
    marks = [pytest.mark.sweep, *[pytest.mark.skipif(not find_spec(needs or "torch"), reason=f"needs {needs}")]]
    return pytest.param(*values, marks=marks)


def by_class(kind, family="llama", args=STEPS, options=(), **changes):
    given = {"optimizer_cls_and_kwargs": (kind, {"lr": 0.02, **dict(options)})}
    return Case(family, batch=4, args=args, trainer_options=lambda _: given, **changes)


def built_before(build, args=STEPS, **options):
    return Case(batch=4, args=args, trainer_options=lambda model: {"optimizers": (build(model), None)}, **options)


def _of_all(kind, model, **options):
    return kind(model.parameters(), **options)


def _matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


def _group_for_each(model):
    return optimizers.CountsInGroups([{"params": [parameter]} for parameter in model.parameters()])


def _bitsandbytes(name, *args, **kwargs):
    import bitsandbytes

    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()  # Ranks and this process serve many tests.
    return getattr(bitsandbytes.optim, name)(*args, **kwargs)


def _torchao(name, *args, **kwargs):
    import torchao.optim

    return getattr(torchao.optim, name)(*args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "reach"),
    [
        (torch.optim.AdamW, Reach.VALUE),
        (optimizers.Muon, Reach.PARAMETER),
        *(sweep(getattr(torch.optim, name), Reach.VALUE) for name in ("Adagrad", "RAdam", "NAdam", "Rprop", "ASGD")),
        sweep(optimizers.ScheduleFree, Reach.VALUE),
        sweep(partial(_bitsandbytes, "AdamW32bit"), Reach.VALUE, needs="bitsandbytes"),
        sweep(partial(_bitsandbytes, "AdamW8bit"), Reach.PARAMETER, needs="bitsandbytes"),
        sweep(partial(_torchao, "AdamW8bit"), Reach.PARAMETER, needs="torchao"),
        sweep(partial(_torchao, "AdamW4bit"), Reach.PARAMETER, needs="torchao"),
        *(sweep(kind, Reach.PARAMETER) for kind in (torch.optim.Muon, torch.optim.Adafactor, transformers.Adafactor)),
        *(sweep(getattr(optimizers, name), Reach.PARAMETER) for name in ("CentredSGD", "ByFanIn", "ClipsEachTensor")),
        *(sweep(getattr(optimizers, name), Reach.PARAMETER) for name in ("MuonByIdentity", "MuonOfAll", "Noisy")),
        sweep(optimizers.CentresNowAndThen, Reach.PARAMETER),
        sweep(optimizers.ByGlobalNorm, Reach.MODEL),
        sweep(torch.optim.LBFGS, Reach.UNKNOWN),
    ],
)
def test_a_trial_finds_how_far_an_optimizer_looks_and_changes_nothing(kind, reach):
    names = {torch.nn.Parameter(torch.ones(shape)): str(shape) for shape in [(64, 96), (32, 8), (4, 4096)]}
    optimizer, shapes = kind(list(names)), {name: parameter.shape for parameter, name in names.items()}
    before, random_state = repr(optimizer.state_dict()), torch.get_rng_state()
    behaviour = try_optimizer(optimizer, names, shapes, torch.device("cpu"))
    assert behaviour.reach == reach, behaviour.failure
    assert behaviour.needs_gradients == (kind in (optimizers.MuonOfAll, optimizers.ByGlobalNorm))
    assert repr(optimizer.state_dict()) == before and torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None and parameter.eq(1).all() for parameter in names)


MUON, MOE_MUON = by_class(optimizers.Muon, config=TIED), by_class(optimizers.Muon, "mixtral")
ADAFACTOR = Case(batch=4, args=STEPS | {"optim": "adafactor", "learning_rate": 0.01, "weight_decay": 0.1})
TORCH_ADAFACTOR = built_before(partial(_of_all, torch.optim.Adafactor))


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (MUON, "tp=2"),
        *(sweep(MUON, layout) for layout in ("dp_shard=2", "tp=3", "tp=2,dp_shard=2", "tp=2,pp=2", "tp=2,cp=2")),
        *(sweep(MUON, layout + ZERO) for layout in ("dp_replicate=2", "tp=2,dp_replicate=2", "pp=2,cp=2")),
        sweep(MUON, "dp_shard=2,dp_replicate=2" + ZERO),
        *(sweep(MOE_MUON, layout) for layout in ("ep=2", "dp_shard=4,ep=2", "tp=2,ep=2", "dp_replicate=4,ep=2" + ZERO)),
        *(sweep(case, layout) for case in (ADAFACTOR, TORCH_ADAFACTOR) for layout in ("tp=2", "dp_shard=2", "pp=2")),
        sweep(by_class(torch.optim.Adafactor, "mixtral"), "ep=2"),
        sweep(by_class(optimizers.Muon, "gpt2"), "tp=2"),
        sweep(by_class(optimizers.Muon, prepare=models.with_lora), "tp=2,dp_shard=2"),
    ],
)
def test_an_optimizer_of_whole_matrices(pool, case, layout):
    assert_parity(pool, case, layout)


@pytest.mark.parametrize("layout", ["tp=2", "dp_shard=2", "dp_replicate=2" + ZERO])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(make(name), id=f"{name} {how}")
        for how, make, names in [
            ("by class", lambda n: by_class(getattr(optimizers, n)), "MuonByIdentity MuonOfAll CentredSGD ByFanIn"),
            ("by class", lambda n: by_class(getattr(optimizers, n)), "ByGlobalNorm ScheduleFree MuonAndAdam Factory"),
            ("built", lambda n: built_before(partial(_of_all, getattr(optimizers, n))), "MuonByIdentity MuonAndAdam"),
            ("by class", lambda n: by_class(getattr(optimizers, n), options={"eps": 1e-3}), "Adagrad"),
        ]
        for name in names.split()
    ],
)
@pytest.mark.sweep
def test_optimizers_as_scripts_write_them(pool, case, layout):
    assert_parity(pool, case, layout)


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        (optimizers.ByGlobalNorm, "pp=2", "by what it sees of the others"),
        (optimizers.Communicates, "tp=2", "runs collectives of its own"),
    ],
)
@pytest.mark.sweep
def test_refusals(pool, kind, layout, message):
    assert message in refusal(pool, by_class(kind), layout)


@pytest.mark.parametrize("layout", ["tp=2", "dp_shard=2"])
@pytest.mark.sweep
def test_copies_outside_the_state_stay_with_their_shards(pool, layout):
    case = by_class(optimizers.AveragingSGD)
    assert_parity(pool, case, layout)
    assert "outside its `state`" in refusal(pool, case, f"{layout},dp_replicate=2{ZERO}")


@pytest.mark.sweep
def test_a_wrapper_in_a_pipeline(pool):
    assert_parity(pool, built_before(partial(_of_all, optimizers.MuonAndAdam)), "pp=2,tp=2")


def _with_attributes(model):
    for matrix in _matrices(model):
        matrix._is_normalized = True
    return model


@pytest.mark.parametrize("layout", ["tp=2", "dp_shard=2", "dp_replicate=2" + ZERO])
@pytest.mark.sweep
def test_an_optimizer_that_goes_by_attributes_of_parameters(pool, layout):
    assert_parity(pool, by_class(optimizers.ByAttribute, prepare=_with_attributes), layout)


def _trained_weight(case, layout, folder, name):
    trainer = case.trainer(folder, plugin_for(layout))
    trainer.train()
    return trainer._parallel.weights.parameters()[name].detach()


@pytest.mark.parametrize(
    ("layout", "name"), [("tp=2", "model.norm.weight"), ("pp=2,pp_schedule=1f1b", "model.embed_tokens.weight")]
)
@pytest.mark.sweep
def test_a_random_update_leaves_copies_of_a_weight_equal(pool, tmp_path, layout, name):
    case = by_class(optimizers.RoundsAtRandom, config=TIED, prepare=lambda model: model.bfloat16())
    assert torch.equal(*pool.run(2, _trained_weight, case, layout, tmp_path, name))


def _state_bytes(case, layout, folder):
    trainer = case.trainer(folder, layout and plugin_for(layout))
    trainer.train()
    tables = state_tables(trainer.optimizer.optimizer)
    return sum(local(tensor).nbytes for table in tables for tensor in tensors_in(list(table.values())))


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (Case(args={"optim": "adamw_torch"}), "dp_replicate=2" + ZERO),
        sweep(Case(args={"optim": "adamw_torch"}), "cp=2" + ZERO),
        *(sweep(MUON, layout) for layout in ("tp=2", "dp_shard=2", "dp_replicate=2" + ZERO)),
        sweep(MOE_MUON, "ep=2"),
    ],
)
def test_two_ranks_hold_half_of_the_state_each(pool, tmp_path, case, layout):
    assert max(pool.run(2, _state_bytes, case, layout, tmp_path)) <= 0.55 * _state_bytes(case, None, tmp_path)


def _fresh_manager(model):
    _bitsandbytes("AdamW", model.parameters())
    return model


BNB = Case(config=WIDE, batch=4, args=ADAMW | {"optim": "adamw_bnb_8bit"}, prepare=_fresh_manager)
TORCHAO = Case(config=WIDE, batch=4, args=ADAMW | {"optim": "adamw_torch_8bit"})
TORCH_MUON = built_before(lambda model: torch.optim.Muon(_matrices(model), lr=0.02), args=ADAMW)


def _same_gradients(trainer_class):
    """Rounding to 8 or 16 bits magnifies the last digit of a gradient, so here all runs get the very same."""

    class Drawn(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            for name, parameter in model.named_parameters():
                generator = torch.Generator().manual_seed(sum(name.encode()) + state.global_step)
                parameter.grad.copy_(torch.randn(parameter.shape, generator=generator))

    return partial(trainer_class, callbacks=[Drawn()])


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        sweep(BNB, "tp=2", "dp_shard=2", needs="bitsandbytes"),
        sweep(BNB, "dp_replicate=2" + ZERO, "pp=2", needs="bitsandbytes"),
        sweep(BNB, "pp=2", "tp=2,cp=2" + ZERO, needs="bitsandbytes"),
        sweep(BNB, STOCK, "tp=2", needs="bitsandbytes"),
        sweep(TORCHAO, "tp=2", "dp_shard=2", needs="torchao"),
        sweep(TORCHAO, STOCK, "dp_replicate=2" + ZERO, needs="torchao"),
        sweep(TORCHAO, "pp=2", "tp=2", needs="torchao"),
        sweep(TORCH_MUON, "tp=2", "dp_shard=2"),
    ],
)
def test_an_optimizer_that_rounds_is_bit_equal_on_equal_gradients(pool, tmp_path, case, first, second):
    case = Case(**{**vars(case), "subclass": _same_gradients})
    train(pool, case, STOCK, tmp_path / "stock")
    train(pool, case, first, tmp_path / "first")
    train(pool, case, second, tmp_path / "second", str(tmp_path / "first/checkpoint-4"))
    for run in ("first", "second"):
        torch.testing.assert_close(saved_weights(tmp_path / run), saved_weights(tmp_path / "stock"), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [sweep(layout, needs="bitsandbytes") for layout in ("tp=2", "dp_shard=2")])
def test_8_bit_adam_has_the_losses_of_one_process_and_resumes_to_the_bit(pool, tmp_path, layout):
    straight = train(pool, BNB, layout, tmp_path / "first")
    assert_close(straight, train(pool, BNB, STOCK, tmp_path / "stock"), "losses")
    assert train(pool, BNB, layout, tmp_path / "second", str(tmp_path / "first/checkpoint-4")) == straight


@pytest.mark.sweep
def test_an_earlier_checkpoint_with_one_ranks_scales_is_refused(pool, tmp_path):
    train(pool, ADAM, "tp=2", tmp_path)
    folder = tmp_path / "checkpoint-4"
    saved = torch.load(path := folder / "parallel_state/optimizer.pt")
    saved["state"]["model.norm.weight"]["absmax1"] = torch.ones(4)
    torch.save(saved, path)
    manifest = json.loads((folder / "parallel_checkpoint.json").read_text())
    manifest["files"]["parallel_state/optimizer.pt"] = path.stat().st_size
    del manifest["checksums"]  # as the first release wrote it
    (folder / "parallel_checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(RankFailure, match="only one tensor-parallel rank's share"):
        train(pool, ADAM, "tp=2", tmp_path, str(folder))


def _thawing(trainer_class):
    class Thaw(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            if state.global_step == 1:
                optimizer.add_param_group({"params": [model.lm_head.weight.requires_grad_()], "initial_lr": 0.02})

    class Trainer(trainer_class):
        def create_scheduler(self, *args, **kwargs):
            self.lr_scheduler = Constant(self.optimizer)

    class Constant(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [group["lr"] for group in self.optimizer.param_groups]

    return partial(Trainer, callbacks=[Thaw()])


def _with_frozen_head(model):
    model.lm_head.requires_grad_(False)
    return model


@pytest.mark.parametrize(("kind", "layout"), [(optimizers.Muon, "tp=2"), (optimizers.Simple, "cp=2" + ZERO)])
@pytest.mark.sweep
def test_a_group_that_is_added_later(pool, kind, layout):
    assert_parity(pool, by_class(kind, prepare=_with_frozen_head, subclass=_thawing), layout)


ADAM = Case(config=TIED, batch=4, args=ADAMW)


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        (ADAM, "dp_replicate=2" + ZERO, "tp=2"),
        sweep(ADAM, "tp=2", "dp_replicate=2" + ZERO),
        sweep(ADAM, "tp=2,cp=2" + ZERO, "dp_shard=2,dp_replicate=2" + ZERO),
        sweep(ADAM, "dp_shard=2,dp_replicate=2" + ZERO, ALONE),
        sweep(ADAM, STOCK, "pp=2,cp=2" + ZERO),
        sweep(Case("mixtral", batch=4, args=ADAMW), "dp_replicate=4,ep=2" + ZERO, "cp=3" + ZERO),
        sweep(by_class(optimizers.Muon, args=ADAMW, config=TIED), "pp=2,tp=2", "dp_shard=2"),
        sweep(by_class(optimizers.MuonByIdentity, args=ADAMW), "tp=2", "dp_replicate=2" + ZERO),
        sweep(built_before(_group_for_each, args=ADAMW), "tp=2", "dp_shard=2"),
        sweep(by_class(optimizers.MuonAndAdam, args=ADAMW), "tp=2", "dp_shard=2"),
        sweep(by_class(torch.optim.Adafactor, "mixtral", args=ADAMW), "ep=2", ALONE),
        sweep(by_class(optimizers.Adagrad, args=ADAMW, options={"eps": 1e-3}), "dp_shard=2", "tp=2,dp_shard=2"),
        sweep(
            Case(batch=4, args=ADAMW | {"optim": "paged_adamw_32bit"}, prepare=_fresh_manager),
            "dp_shard=2",
            "cp=2" + ZERO,
            needs="bitsandbytes",
        ),
        sweep(Case(batch=4, args=ADAMW | {"optim": "adafactor"}), STOCK, "tp=2"),
        sweep(Case(batch=4, args=ADAMW | {"optim": "adafactor"}), "dp_shard=2", "pp=2"),
    ],
)
def test_resuming_on_another_layout(pool, tmp_path, case, first, second):
    assert_resumes(pool, tmp_path, case, first, second)


def _with_its_own_schedule(model):
    optimizer = transformers.Adafactor(model.parameters(), warmup_init=True)
    return {"optimizers": (optimizer, transformers.optimization.AdafactorSchedule(optimizer))}


@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2", "dp_replicate=2,shard_optimizer=true"])
@pytest.mark.sweep
def test_a_scheduler_may_read_the_state_of_the_first_parameter(pool, layout):
    assert_parity(pool, Case(trainer_options=_with_its_own_schedule), layout)
