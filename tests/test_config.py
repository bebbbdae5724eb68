from pathlib import Path

import pytest
import transformers

import hf_parallel
from hf_parallel import ParallelPlugin
from tests.support import models
from tests.support.parity import Case, plugin_for, refusal

LAYOUTS = sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))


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
    ):
        assert ParallelPlugin.from_spec(spec) == expected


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
        ("plan: {lm_head: colwize}", "'lm_head'.*Did you mean 'colwise'"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, text, message):
    (tmp_path / "layout.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        ParallelPlugin.from_spec(tmp_path / "layout.yaml")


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
