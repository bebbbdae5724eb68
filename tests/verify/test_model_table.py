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
