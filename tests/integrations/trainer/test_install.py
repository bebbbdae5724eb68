"""`install()`: scripts that were written for the stock Trainer."""

import pickletools
import zipfile
from dataclasses import dataclass

import pytest
import torch
import transformers

import hf_parallel
from hf_parallel import ParallelPlugin
from hf_parallel.integrations.trainer.plugin_selection import defaults
from tests.support.parity import Case, assert_parity, installed, saved_weights
from tests.tensor_parallel.test_dropout import with_dropout


class Earlier(transformers.Trainer):
    """Defined before `install()`, with no `**kwargs`, and naming its base class instead of `super()`."""

    def __init__(self, model, args, train_dataset, eval_dataset, data_collator):
        transformers.Trainer.__init__(self, model, args, data_collator, train_dataset, eval_dataset)

    def training_step(self, *args):
        return transformers.Trainer.training_step(self, *args)


def _later():
    class Later(transformers.Trainer):
        def __init__(self, model, args, train_dataset, eval_dataset, data_collator):
            super().__init__(model, args, data_collator, train_dataset, eval_dataset)

    return Later


KINDS = {
    "stock": lambda: transformers.Trainer,
    "defined earlier": lambda: Earlier,
    "defined later": _later,
    "ours": lambda: hf_parallel.Trainer,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(every_axis=False)
def test_every_subclass_takes_a_plugin(pool, kind):
    class Installing:
        def run(self, size, function, *args, **options):
            def inside():
                with installed():
                    return function(*args)

            return pool.run(size, inside, **options)

    case = Case(accumulation=2, subclass=lambda stock: KINDS[kind]() if stock is hf_parallel.Trainer else stock)
    assert_parity(Installing(), case, "pp=2")


@pytest.mark.parametrize("kind", [transformers.Trainer, hf_parallel.Trainer])
def test_without_a_plugin_nothing_changes_by_a_bit(tmp_path, kind):
    def run(kind, folder):
        args = {"optim": "adamw_torch", "max_grad_norm": 0.5, "save_strategy": "steps", "save_steps": 1}
        case = Case(config=with_dropout("llama", 0.2), reference_accumulation=2, args=args, subclass=lambda _: kind)
        trainer = case.trainer(folder)
        trainer.train()
        losses = [entry.get("loss") for entry in trainer.state.log_history], trainer.evaluate()["eval_loss"]
        files = sorted(path.name for path in (folder / "checkpoint-2").iterdir())
        return saved_weights(folder / "checkpoint-2"), losses, files, torch.get_rng_state().tolist()

    weights, *expected = run(transformers.Trainer, tmp_path / "stock")
    with installed():
        their_weights, *actual = run(kind, tmp_path / "installed")
    torch.testing.assert_close(their_weights, weights, rtol=0, atol=0)
    assert actual == expected


def test_the_first_plugin_that_is_given_wins(tmp_path, monkeypatch):
    def chosen(plugin=None):
        return Case(subclass=lambda _: transformers.Trainer).trainer(tmp_path, plugin).parallel_plugin.num_microbatches

    monkeypatch.setenv("HF_PARALLEL_CONFIG", "num_microbatches=1")
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    with installed():
        assert chosen() == 1
        hf_parallel.install(ParallelPlugin(num_microbatches=2))
        assert chosen() == 2
        transformers.HfArgumentParser(Options).parse_args_into_dataclasses(["--parallel_config", "num_microbatches=3"])
        assert chosen() == 3
        assert chosen(ParallelPlugin(num_microbatches=4)) == 4
    with pytest.raises(TypeError, match="from_spec"):
        hf_parallel.install("pp=2")


@dataclass
class Options:
    name: str = ""


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("run.json", '{"name": "a", "parallel_config": "num_microbatches=3"}'),
        ("run.yaml", "name: a\nparallel_config:\n  num_microbatches: 3\n"),
    ],
)
def test_a_file_of_arguments_may_hold_the_layout(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    with installed():
        parser = transformers.HfArgumentParser(Options)
        assert getattr(parser, f"parse_{file[4:]}_file")(tmp_path / file) == (Options("a"),)
        assert defaults.parsed == ParallelPlugin(num_microbatches=3)
        assert "--parallel_config" in parser.format_help()


def test_so_may_the_config_file_of_trl(tmp_path):
    import trl

    (tmp_path / "run.yaml").write_text("name: a\nparallel_config: num_microbatches=3\n")
    with installed():
        assert trl.TrlParser(Options).parse_args_and_config(["--config", str(tmp_path / "run.yaml")]) == (Options("a"),)
        assert defaults.parsed == ParallelPlugin(num_microbatches=3)


def test_saved_arguments_do_not_name_this_package(tmp_path):
    case = Case(arguments_class=hf_parallel.TrainingArguments, subclass=lambda _: hf_parallel.Trainer)
    case.trainer(tmp_path, parallel_config="num_microbatches=2").save_model()
    with zipfile.ZipFile(tmp_path / "training_args.bin") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        words = [str(word) for _, word, _ in pickletools.genops(archive.read(name))]
    assert "transformers.training_args TrainingArguments" in words
    assert not [word for word in words if word.startswith("hf_parallel")]
