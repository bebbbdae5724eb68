"""Checksums, and going on from the checkpoint before a damaged one."""

import json
import logging
import os
import random
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.checkpoint.test_checkpoint import ALONE, STOCK, TIED, _train, contents, train
from tests.support.parity import plugin_for

EVERY_TWO = {"save_steps": 2}


@pytest.fixture(scope="module")
def straight(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    losses = train(pool, TIED, "tp=2", folder, **EVERY_TWO)
    for step in (6, 7):
        shutil.rmtree(folder / f"checkpoint-{step}")
    return folder, losses


@pytest.fixture
def run(straight, tmp_path):
    return shutil.copytree(straight[0], tmp_path / "run")


def _resume(folder, layout="tp=2", checkpoint=True):
    """The losses, and what was said."""
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("hf_parallel").addHandler(handler)
    try:
        return _train(TIED, layout, folder, checkpoint, save_strategy="no"), "\n".join(said)
    finally:
        logging.getLogger("hf_parallel").removeHandler(handler)


def _flip(path, place, mask=1):
    data = bytearray(path.read_bytes())
    data[place] ^= mask
    path.write_bytes(data)


@pytest.mark.parametrize("flips", [4, pytest.param(100, marks=pytest.mark.sweep)])
def test_each_flipped_byte_is_noticed_or_harmless(pool, straight, run, flips):
    chance, newest, noticed = random.Random(0), run / "checkpoint-4", 0
    files = sorted(
        contents(newest), key=lambda path: (path.suffix != ".distcp", path.name != "trainer_state.json", path)
    )
    for number in range(flips):
        path = files[number % len(files)]
        place, mask = chance.randrange(path.stat().st_size), 1 << chance.randrange(8)
        _flip(path, place, mask)
        losses, said = pool.run(2, _resume, run)[0]
        _flip(path, place, mask)
        assert losses == straight[1], (path, place)
        assert (run / "model.safetensors").read_bytes() == (straight[0] / "model.safetensors").read_bytes()
        noticed += (is_named := f"Resuming from {run / 'checkpoint-2'}" in said)
        assert is_named or path.suffix in (".json", ".bin")
        assert not is_named or path.suffix == ".json" or str(path) in said
    print(f"{noticed} of {flips} were noticed.")


def test_a_checkpoint_that_was_asked_for_by_name_has_no_stand_in(pool, run):
    _flip(shard := run / "checkpoint-4/parallel_state/__1_0.distcp", 1000)
    assert f"{shard} is damaged" in pool.refusal(2, _resume, run, "tp=2", str(run / "checkpoint-4"))


def test_a_missing_trainer_state_is_refused_by_name(pool, run):
    (state := run / "checkpoint-4/trainer_state.json").unlink()
    assert f"{state} is missing" in pool.refusal(2, _resume, run, "tp=2", str(run / "checkpoint-4"))


@pytest.mark.sweep
def test_the_limit_removes_a_damaged_checkpoint_before_a_whole_one(pool, run):
    _flip(run / "checkpoint-4/scheduler.pt", 100)
    train(pool, TIED, "tp=2", run, True, save_total_limit=2, max_steps=3)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]


def _edit(path, **changes):
    """As another editor would save it."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=4), newline="\r\n")


@pytest.mark.sweep
def test_a_person_may_edit_the_trainer_state(pool, straight, run):
    state, manifest = (run / "checkpoint-4" / name for name in ("trainer_state.json", "parallel_checkpoint.json"))
    _edit(state, save_steps=3)
    _edit(manifest)
    assert "damaged" not in pool.run(2, _resume, run)[0][1]
    _edit(state, total_flos=0)
    assert 'remove its line under "checksums"' in pool.refusal(2, _resume, run, "tp=2", str(state.parent))
    checksums = json.loads(manifest.read_text())["checksums"]
    _edit(manifest, checksums={name: checksums[name] for name in checksums if name != state.name})
    assert pool.run(2, _resume, run, "tp=2", str(state.parent))[0][0] == straight[1]


@pytest.mark.sweep
def test_it_falls_back_without_a_plugin_and_among_stock_checkpoints(pool, run, tmp_path):
    _flip(run / "checkpoint-4/scheduler.pt", 100)
    assert "checkpoint-4/scheduler.pt is damaged" in pool.run(1, _resume, run, ALONE)[0][1]
    train(pool, TIED, STOCK, tmp_path / "stock")
    (tmp_path / "stock/checkpoint-7/trainer_state.json").unlink()  # The stock Trainer writes it last.
    assert f"Resuming from {tmp_path / 'stock/checkpoint-4'}" in pool.run(2, _resume, tmp_path / "stock")[0][1]


def _on_a_disk_of_its_own(folder, layout="tp=2", **changes):
    (own := folder / f"disk{dist.get_rank()}").mkdir(exist_ok=True)
    before = Path.cwd()
    os.chdir(own)
    try:
        trainer = TIED.trainer("output", plugin_for(layout), **changes)
        try:
            trainer.train()
        except ValueError as error:
            return trainer.state.global_step, str(error)
        return trainer.save_model()
    finally:
        os.chdir(before)


def test_a_missing_shared_disk_is_found_before_the_first_step(pool, tmp_path):
    for step, message in pool.run(2, _on_a_disk_of_its_own, tmp_path):
        assert step == 0
        assert "Rank 1 on" in message
        assert "All ranks must save to one file system" in message


@pytest.mark.parametrize("changes", [{"save_strategy": "no"}, {"save_only_model": True}], ids=str)
@pytest.mark.sweep
def test_a_model_alone_needs_no_shared_disk(pool, straight, tmp_path, changes):
    assert pool.run(2, _on_a_disk_of_its_own, tmp_path, **changes) == [None, None]
    assert (tmp_path / "disk0/output/model.safetensors").read_bytes() == (
        straight[0] / "model.safetensors"
    ).read_bytes()
    assert not contents(tmp_path / "disk1")


@pytest.mark.parametrize("layout", ["dp_replicate=2", "cp=2,async_save=true"])
@pytest.mark.sweep
def test_replicas_save_whole_checkpoints_on_the_first_disk(pool, tmp_path, layout):
    assert pool.run(2, _on_a_disk_of_its_own, tmp_path, layout) == [None, None]
    assert not contents(tmp_path / "disk1")
    train(pool, TIED, layout, tmp_path / "resumed", str(tmp_path / "disk0/output/checkpoint-4"))
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("resumed", "disk0/output")}) == 1
