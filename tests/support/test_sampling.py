"""The rule by which `make test` chooses its cases."""

from tests.support.sampling import select


def _kept(layouts, names=(), models=("llama",)):
    cases = [{"model": model, "layout": layout} for model in models for layout in layouts]
    return [tuple(cases[index].values()) for index in select(cases, names)]


def test_every_axis_stays_on_the_fewest_ranks_that_have_it():
    layouts = ["tp=1", "tp=4", "tp=2", "pp=2,pp_schedule=zbv,dp_shard=2", "cp=2", "cp=2,cp_method=ulysses"]
    assert {layout for _, layout in _kept(layouts)} == {layouts[2], layouts[3], layouts[5]}


def test_other_values_take_turns_and_all_stay_if_they_are_named():
    assert _kept(["tp=2", "pp=2"], models="abc") == [("a", "tp=2"), ("b", "pp=2")]
    assert _kept(["tp=2", "pp=2"], ["model"], "abc") == [("a", "tp=2"), ("b", "pp=2"), ("c", "tp=2")]


def test_a_variant_keeps_two_cases():
    assert select([{"layout": x} for x in ("tp=2,pp=2", "tp=2", "cp=2", "pp=2")], every_axis=False) == [1, 2]
