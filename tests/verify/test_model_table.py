"""The table of verified models, and the tool that writes it."""

import pytest

from tests.support.launching import ROOT
from tools import sweep_models


def test_the_page_of_models_meets_its_targets_and_has_none_that_is_wrong():
    tp, cp, pp, ep = zip(*sweep_models.read_rows(ROOT / "docs/reference/models.md").values(), strict=True)
    assert {cell.partition(":")[0] for cell in (*tp, *cp, *pp)} == {"verified", "refused", "no tiny model"}
    assert all(cells.count("verified") >= least for cells, least in ((tp, 100), (cp, 90), (pp, 130), (ep, 60)))
    assert not [cell for cell in ep if cell.startswith("WRONG")]


@pytest.mark.sweep
def test_the_sweep_merges_its_rows_into_the_page(pool, tmp_path):
    page = tmp_path / "models.md"
    for model_type in ("mamba", "gemma"):
        pool.run(2, sweep_models.sweep, [model_type], page)
    rows = sweep_models.read_rows(page)
    assert rows["gemma"] == [*["verified"] * 3, "no experts"]
    assert "Conv1d" in rows["mamba"][1]
