"""The table of verified models, and the tool that writes it."""

import re

import pytest

from tests.support.launching import ROOT
from tools import sweep_models


def test_the_page_of_models_meets_its_targets_and_has_none_that_is_wrong():
    tp, cp, pp, ep = zip(*sweep_models.read_rows(ROOT / "docs/reference/models.md").values(), strict=True)
    outcomes = [[re.sub("(:| with| on).*", "", cell) for cell in cells] for cells in (tp, cp, pp, ep)]
    assert {outcome for cells in outcomes[:3] for outcome in cells} == {"verified", "refused", "no tiny model"}
    assert all(cells.count("verified") >= least for cells, least in zip(outcomes, (170, 160, 180, 60), strict=True))
    assert not [cell for cell in ep if cell.startswith("WRONG")]


@pytest.mark.sweep
def test_the_sweep_merges_its_rows_into_the_page(pool, tmp_path):
    page = tmp_path / "models.md"
    for model_type in ("bloom", "gemma3"):
        pool.run(2, sweep_models.sweep, [model_type], page)
    rows = sweep_models.read_rows(page)
    assert rows["gemma3"] == ["verified with images: 100% split", *["verified with images"] * 2, "no experts"]
    assert "bypasses AttentionInterface" in rows["bloom"][1]


@pytest.mark.parametrize(
    ("model_type", "axis"),
    {"dots3_note": "pp", "emu3": "tp", "fuyu": "cp", "llama4": "cp", "mllama": "tp", "phi4_multimodal": "cp"}.items(),
)
@pytest.mark.sweep
def test_each_form_of_images_is_verified(pool, model_type, axis):
    for cells in pool.run(2, sweep_models.check, model_type, [axis]):
        assert cells[axis].startswith("verified with images")


@pytest.mark.sweep
def test_a_model_whose_images_are_refused_is_verified_on_text_and_says_so(pool):
    cells, _ = pool.run(2, sweep_models.check, "mllama", ["pp"])
    assert cells["pp"] == "verified on text alone: a batch with images is refused"
