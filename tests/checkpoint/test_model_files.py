"""A model's files: who writes them, and what a folder holds at each moment while they replace older ones."""

import json
import os
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import conversion_mapping

from hf_parallel.checkpoint import model_files, original_format
from hf_parallel.checkpoint.replace_model import replace_model
from tests.support import models
from tests.support.parity import Case, plugin_for, ranks_for


def _tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def _bytes_written(family, layout, folder, hosts, file_size):
    """To each file, by this rank."""
    os.environ["GROUP_RANK"] = str(dist.get_rank() * hosts // dist.get_world_size())
    trainer, written, stock = Case(family).trainer(folder, plugin_for(layout)), Counter(), Path.open

    class Counting:
        def __init__(self, path):
            self.name, self.stream = path.name, stock(path, "r+b")
            self.seek = self.stream.seek

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.stream.close()

        def write(self, data):
            written[self.name] += self.stream.write(data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Path,
            "open",
            lambda path, mode="r", *a, **k: Counting(path) if mode == "r+b" else stock(path, mode, *a, **k),
        )
        trainer.model.save_pretrained(folder, max_shard_size=file_size)
    return written


@pytest.mark.parametrize(
    ("family", "layout", "hosts", "file_size"),
    [
        ("llama", "tp=2", 1, "50GB"),
        ("mixtral", "dp_shard=2,ep=2", 2, "10KB"),
        pytest.param("mixtral", "tp=2,pp=2", 2, "20KB", marks=pytest.mark.sweep),
        pytest.param("gpt2", "pp=4", 1, "20KB", marks=pytest.mark.sweep),
    ],
)
def test_ranks_write_like_shares_and_one_host_each_file(pool, tmp_path, family, layout, hosts, file_size):
    written = pool.run(ranks := ranks_for(layout), _bytes_written, family, layout, tmp_path / "ours", hosts, file_size)
    assert max(each.total() for each in written) < 1.25 * min(each.total() for each in written)
    for file in (tmp_path / "ours").glob("*.safetensors"):
        assert len({rank * hosts // ranks for rank in range(ranks) if written[rank][file.name]}) == 1
    models.tiny_model(family).save_pretrained(tmp_path / "stock")
    torch.testing.assert_close(_tensors(tmp_path / "ours"), _tensors(tmp_path / "stock"), rtol=0, atol=0)


@pytest.mark.sweep
def test_each_node_gets_a_copy_with_save_on_each_node(pool, tmp_path):
    def save(shared):
        rank = dist.get_rank()
        os.environ.update(
            GROUP_RANK=str(rank // 2), LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
        )
        trainer = Case().trainer(tmp_path, plugin_for("tp=2,pp=2"), save_on_each_node=True)
        assert trainer.args.should_save == (rank % 2 == 0)
        trainer.save_model(str(tmp_path / ("shared" if shared else f"node{rank // 2}")))

    pool.run(4, save, True)
    pool.run(4, save, False)
    for name in ("shared", "node0", "node1"):
        torch.testing.assert_close(_tensors(tmp_path / name), models.tiny_model().state_dict(), rtol=0, atol=0)


def test_the_conversions_are_looked_up_once(pool, tmp_path):
    def walks():
        trainer, calls = Case("mixtral").trainer(tmp_path, plugin_for("tp=2")), []
        stock = original_format.get_model_conversion_mapping
        with pytest.MonkeyPatch.context() as patch:
            for module in (original_format, conversion_mapping):
                patch.setattr(
                    module, "get_model_conversion_mapping", lambda *a, **k: (calls.append(1), stock(*a, **k))[1]
                )
            trainer.save_model()
        return len(calls)

    assert max(pool.run(2, walks)) <= 2  # The other is `save_pretrained`'s own.


class Killed(BaseException):
    pass


def _write(folder, label, files, config):
    folder.mkdir()
    (folder / "config.json").write_text(config)
    names = [f"model-{n + 1:05d}-of-{files:05d}.safetensors" for n in range(files)] if files > 1 else []
    for name in names or [model_files.SAFE_WEIGHTS_NAME]:
        (folder / name).write_text(label)
    if names:
        (folder / model_files.SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps({"weight_map": dict(enumerate(names))}))


def _loaded(folder):
    """The config, and whose weights a loader would find."""
    single, index = folder / model_files.SAFE_WEIGHTS_NAME, folder / model_files.SAFE_WEIGHTS_INDEX_NAME
    if not (single.exists() or index.exists()):
        return None
    files = [single.name] if single.exists() else json.loads(index.read_text())["weight_map"].values()
    return (folder / "config.json").read_text(), {(folder / file).read_text() for file in files}


def _replace_until_killed(staged, folder, changes, *, has_links=True):
    def counted(stock):
        def change(*args, **kwargs):
            if next(changes, None) is None:
                raise Killed
            return stock(*args, **kwargs)

        return change

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("replace", "rename", "unlink", "hardlink_to"):
            patch.setattr(Path, name, counted(getattr(Path, name)))
        if not has_links:
            patch.setattr(Path, "hardlink_to", lambda *_: (folder / "absent").stat())
        replace_model(staged, folder)
        return False
    return True


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("new_config", ["same", "other"])
@pytest.mark.parametrize(("old", "new"), [(3, 3), (3, 2), (1, 3), (3, 1), (1, 1)])
def test_a_kill_at_any_moment_leaves_no_mix(tmp_path, old, new, new_config, has_links):
    folder, staged = tmp_path / "model", tmp_path / "staged"
    whole = [("same", {"old"}), (new_config, {"new"}), *[None] * (new_config == "other")]
    for changes in range(100):
        _write(folder, "old", old, "same")
        _write(staged, "new", new, new_config)
        was_killed = _replace_until_killed(staged, folder, iter(range(changes)), has_links=has_links)
        assert _loaded(folder) in (whole if was_killed else whole[1:2])

        shutil.rmtree(staged)
        _write(staged, "next", new, "same")
        names = {path.name for path in staged.iterdir()}
        assert not _replace_until_killed(staged, folder, iter(range(100)), has_links=has_links)
        assert _loaded(folder) == ("same", {"next"})
        assert len([*folder.iterdir()]) == len(names)
        assert not has_links or {path.name for path in folder.iterdir()} == names
        shutil.rmtree(folder), shutil.rmtree(staged)
        if not was_killed:
            break
    assert changes > 2
    assert not was_killed
