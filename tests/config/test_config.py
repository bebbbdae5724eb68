from pathlib import Path

import pytest
import transformers

import hf_parallel
from hf_parallel import ParallelPlugin
from tests.support import models
from tests.support.parity import Case, plugin_for, refusal

LAYOUTS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def test_inline_yaml_and_json_agree_with_python(tmp_path):
    expected = ParallelPlugin(tp_size=2, pp_size=2, pp_schedule="zbv", sequence_parallel=True)
    (tmp_path / "a.yaml").write_text("tp_size: 2\npp: 2\npp_schedule: zbv\nsequence_parallel: true\n")
    (tmp_path / "b=1.json").write_text(
        '{"tp": 2, "pp_size": 2, "pp_schedule": "zbv", "sequence_parallel": true}', "utf-16"
    )
    for spec in (
        " tp=2, pp_size = 2,pp_schedule=zbv,sequence_parallel=True,",
        tmp_path / "a.yaml",
        tmp_path / "b=1.json",
        {"TP": "2", "pp_size": 2, "pp_schedule": "zbv", "sequence_parallel": True, "plan": None},
    ):
        assert ParallelPlugin.from_spec(spec) == expected


PLAIN = "tp_size: 2\npp_size: 2\npp_schedule: 1f1b\nsequence_parallel: true\n"
SAVED = {
    "bom.yaml": PLAIN.encode("utf-8-sig"),
    "notepad.YML": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "wide.yaml": PLAIN.encode("utf-32"),
    "unmarked.yaml": PLAIN.encode("utf-16-le"),
    "quoted.yaml": b"tp_size: '2'\npp_size: \" 2 \"\npp_schedule: '1f1b'\nsequence_parallel: 'yes'",
    "cases.yaml": b"TP_SIZE: 2\nppSize: 2\nPP Schedule: 1F1B\nSequence_Parallel: ON",
    "hyphens.yaml": b"tp-size: 2\npp-size: 2\npp-schedule: 1f-1b\nsequence-parallel: yes",
    "unset.yaml": PLAIN.encode() + b"plan:\npp_partition: ~\nnum_microbatches: auto",
    "prefix.yaml": PLAIN.replace("tp_size", "parallelism_config_tp_size").encode(),
    "loose.json": '{"TP": "2", "pp-size": 2.0, "pp_schedule": "1F1B", "sequence_parallel": 1}'.encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_plugin(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    expected = ParallelPlugin(tp_size=2, pp_size=2, pp_schedule="1f1b", sequence_parallel=True)
    assert ParallelPlugin.from_spec(tmp_path / name) == expected


def accelerate_block(**options):
    return "parallelism_config:\n" + "".join(f"  parallelism_config_{key}: {options[key]}\n" for key in options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("plan: {Model.my-Block.*.MLP: Data-Parallel}", {"plan": {"Model.my-Block.*.MLP": "data_parallel"}}),
        ("plan: {a: &style colwise, 0: *style}", {"plan": {"a": "colwise", "0": "colwise"}}),
        ("pp_partition: ['3', 010]", {"pp_partition": (3, 10)}),
        ("pp_partition: 3, 5", {"pp_partition": (3, 5)}),
        ("verify: No", {"verify": False}),
        ("parallelism_config: {tp_size: 2}", {"tp_size": 2}),
        (accelerate_block(tp_size=2, cp_size=2, cp_comm_strategy="alltoall", sp_size=1), {"tp_size": 2, "cp_size": 2}),
        (accelerate_block(cp_size=1, sp_size=4, sp_backend="deepspeed"), {"cp_size": 4, "cp_method": "ulysses"}),
    ],
)
def test_values_mean_what_they_say(tmp_path, text, options):
    (tmp_path / "layout.yaml").write_text(text)
    assert ParallelPlugin.from_spec(tmp_path / "layout.yaml") == ParallelPlugin(**options)


def _aliases(first, levels):
    lines = [f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(levels)]
    return "\n".join(["plan:", f"  a0: &a0 {first}", *lines])


UNBOUNDED = {
    "large.yaml": ("tp: 2\n#" + "x" * 10**6, "over 1 MB"),
    "large.json": ('{"tp": 2}' + " " * 10**6, "over 1 MB"),
    "aliases.yaml": (_aliases("[]", 30), "expands to over 1 MB"),
    "long_aliases.yaml": (_aliases("x" * 20_000, 2), "expands to over 1 MB"),
    "itself.yaml": ("plan: &plan {a: *plan}", "recursive"),
    "deep.yaml": ("plan: " + "{a: " * 10**4, "recursion depth"),
    "nested.json": ('{"pp_partition": ' + "[" * 600 + "]" * 600 + "}", "pp_partition must give"),
    "deep.json": ("[" * 10**5, "recursion depth"),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_files_without_bound_are_refused(tmp_path, name):
    text, message = UNBOUNDED[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        ParallelPlugin.from_spec(tmp_path / name)


def test_yaml_runs_no_code(tmp_path):
    (tmp_path / "layout.yaml").write_text(f"tp: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']")
    with pytest.raises(ValueError, match="tp_size must be a whole number"):
        ParallelPlugin.from_spec(tmp_path / "layout.yaml")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("path", LAYOUTS, ids=lambda path: path.name)
def test_shipped_layouts_are_valid(path):
    assert ParallelPlugin.from_spec(path) != ParallelPlugin()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tp_sise=2", "Unknown key 'tp_sise'.*Did you mean 'tp_size'"),
        ("pp=2,pp_schedule=zvb", "Did you mean 'zbv'"),
        ("cp_method=rign", "Did you mean 'ring'"),
        ("tp=0", "tp_size must be a whole number"),
        ("tp=two", "tp_size must be a whole number"),
        ("tp=true", "tp_size must be a whole number"),
        ("sequence_parallel=2", "true or false"),
        ("tp=2,tp_size=4", "gives tp_size twice"),
        ("tp=2 pp=2", "Cannot read 'tp=2 pp=2'"),
        ("plan=colwise", "plan must map"),
        ("nowhere/tp.yaml", "'nowhere/tp.yaml' does not exist"),
        (" ", "empty"),
        (".", "is a folder"),
        ("auto", "Only --parallel_config and HF_PARALLEL_CONFIG take 'auto'"),
        ("tp=2.5", "tp_size must be a whole number"),
        ("TP=2,parallelism_config_tp_size=2", "gives tp_size twice"),
        ("parallelism_config_tp_sise=2", "Did you mean 'tp_size'"),
        ("sp_size=2", "sequence_parallel=true .* or cp_size with cp_method=ulysses"),
    ],
)
def test_bad_specs_name_their_cause(spec, message):
    with pytest.raises(ValueError, match=message):
        ParallelPlugin.from_spec(spec)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys and values"),
        ("tp: [2", "Cannot read"),
        ("tp: 2\ntp: 4", "gives tp twice"),
        ("distributed_type: MULTI_GPU", "is an Accelerate file"),
        (accelerate_block(cp_size=2, sp_size=2), "Set one of them to 1"),
        ("[tp]: 2", "a key must be a name"),
        ("plan:\n\tlm_head: colwise", r"found character '\\t' .* line 2"),
        ("plan:\n  *.mlp: non_parallel", r"quotes around a leading \*"),
        ("tp:\xa02\npp: 2", "no-break spaces"),
        ("tp:", "tp_size must be a whole number"),
        ("plan: {lm_head: colwize}", "'lm_head'.*Did you mean 'colwise'"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, text, message):
    (tmp_path / "layout.yaml").write_text(text)
    with pytest.raises(ValueError, match=message) as raised:
        ParallelPlugin.from_spec(tmp_path / "layout.yaml")
    assert "\n" not in str(raised.value)


def test_ranks_left_over_become_replicas():
    assert ParallelPlugin(tp_size=2).sizes(8) == {"pp": 1, "dp_replicate": 4, "dp_shard": 1, "cp": 1, "tp": 2}


@pytest.mark.parametrize(
    ("spec", "needed"), [("tp=2", "a multiple of 2"), ("dp_replicate=2", "2"), ("dp_replicate=1", "1")]
)
def test_sizes_must_fit_the_ranks(pool, tmp_path, spec, needed):
    message = pool.refusal(3, lambda: Case(batch=6, eval_batch=6).trainer(tmp_path, plugin_for(spec)))
    assert f"needs {needed} ranks, but this run has 3" in message


@pytest.mark.parametrize(("layout", "remedy"), [("pp=3", "at most 2"), ("pp=2,pp_schedule=zbv", "pp_schedule='1f1b'")])
def test_more_stages_than_blocks(pool, layout, remedy):
    message = refusal(pool, Case(config={"num_hidden_layers": 2}), layout)
    assert "only 2 blocks" in message
    assert remedy in message


def test_the_argument_wins_over_the_flag_and_the_flag_over_the_variable(tmp_path, monkeypatch):
    def chosen(flag=None, **options):
        args = hf_parallel.TrainingArguments(str(tmp_path), parallel_config=flag)
        return hf_parallel.Trainer(models.tiny_model(), args, **options).parallel_plugin

    assert chosen() is None
    monkeypatch.setenv("HF_PARALLEL_CONFIG", "num_microbatches=1")
    assert chosen().num_microbatches == 1
    assert chosen("num_microbatches=2").num_microbatches == 2
    assert chosen("num_microbatches=2", parallel_plugin=ParallelPlugin(num_microbatches=3)).num_microbatches == 3


def test_a_file_of_arguments_may_hold_the_fields_themselves(tmp_path):
    values = {"output_dir": str(tmp_path), "parallel_config": {"num-microbatches": "2"}}
    (args,) = transformers.HfArgumentParser(hf_parallel.TrainingArguments).parse_dict(values)
    assert hf_parallel.Trainer(models.tiny_model(), args).parallel_plugin == ParallelPlugin(num_microbatches=2)


def test_the_flag_is_parsed_like_any_other(tmp_path):
    parser = transformers.HfArgumentParser(hf_parallel.TrainingArguments)
    (args,) = parser.parse_args_into_dataclasses(["--output_dir", str(tmp_path), "--parallel_config", "tp=2"])
    assert args.parallel_config == "tp=2"


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("fsdp", True, "dp_shard_size"),
        ("deepspeed_plugin", object(), "dp_shard_size"),
        ("parallelism_config", object(), "ParallelPlugin"),
        ("auto_find_batch_size", True, "per_device_train_batch_size"),
    ],
)
def test_rival_options_say_what_to_write_instead(tmp_path, name, value, remedy):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    setattr(args, name, value)
    with pytest.raises(ValueError, match=remedy):
        hf_parallel.Trainer(models.tiny_model(), args, parallel_plugin=ParallelPlugin())
