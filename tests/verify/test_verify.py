"""Tiny models keep what matters, `verify` catches planted faults, and the Trainer checks what no test covers."""

import contextlib
import io
import json
import logging
import random
import re
import subprocess
import sys
import tempfile
from datetime import timedelta
from unittest import mock

import numpy
import pytest
import torch
import transformers
from transformers import AutoConfig

from hf_parallel.cli.main import main
from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.plans import Attention, registry
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.verify import preflight, ranks
from hf_parallel.verify.reference import BatchSplit
from hf_parallel.verify.tiny_model import NoTinyModel, Original, find_tiny_model
from hf_parallel.verify.verdict import verify_tiny_model
from tests.support import models
from tests.support.launching import ROOT, launch
from tests.support.parity import Case, assert_parity, plugin_for, ranks_for, refusal
from tools import sweep_models

CPU, TIMEOUT = torch.device("cpu"), timedelta(seconds=60)


def full_size(family, head="CausalLM", **changes):
    with torch.device("meta"):
        return Original.of(models.auto_class(head).from_config(AutoConfig.for_model(family, **changes)))


def tiny_model_of(original, **layout):
    layout = ParallelConfig(**layout)
    tiny, _ = find_tiny_model(original, layout, BatchSplit(1, 1, 4, 1), CPU)
    return tiny, tiny.build(original, CPU)


def fault_of(family, head, changes, layout):
    return verify_tiny_model(full_size(family, head, **changes), ParallelConfig.from_spec(layout), CPU, TIMEOUT).fault


def saved_config(folder, family):
    AutoConfig.for_model(family, num_hidden_layers=8).save_pretrained(folder)
    return str(folder)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        return main(["verify", *map(str, words)]), printed.getvalue()


@pytest.mark.parametrize(("queries", "keys", "ranks"), [(128, 8, 2), (9, 3, 2), (28, 4, 3), (64, 1, 4), (40, 40, 3)])
def test_a_twin_keeps_ratios_remainders_and_ties(queries, keys, ranks):
    sizes = {"hidden_size": 128 * queries, "intermediate_size": 11009, "vocab_size": 50257, "num_hidden_layers": 80}
    original = full_size(
        "llama", num_attention_heads=queries, num_key_value_heads=keys, tie_word_embeddings=True, **sizes
    )
    before = original.config.to_dict()
    _, model = tiny_model_of(original, tp_size=ranks)
    assert model.config.num_attention_heads / model.config.num_key_value_heads == queries / keys
    assert (model.config.num_key_value_heads < ranks) == (keys < ranks)
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        assert getattr(model.config, name) % ranks == before[name] % ranks
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.num_parameters() < 3e6
    assert original.config.to_dict() == before


def test_a_twin_has_each_kind_of_block_and_windows_that_its_batches_exceed():
    tiny, model = tiny_model_of(full_size("gemma3_text"))
    assert set(model.config.layer_types) == {"sliding_attention", "full_attention"}
    assert model.config.sliding_window < tiny.batches["padded"]["input_ids"].shape[1] / 2
    _, model = tiny_model_of(full_size("deepseek_v3", first_k_dense_replace=20))
    assert [hasattr(block.mlp, "experts") for block in model.model.layers] == [False, False, False, True]
    _, model = tiny_model_of(full_size("qwen2_moe", decoder_sparse_step=6))  # No list tells of these.
    assert any(hasattr(block.mlp, "experts") for block in model.model.layers)


def test_a_size_of_unknown_name_cannot_exhaust_memory():
    class WithTable(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.table = torch.nn.Embedding(config.slots, 1024)

    with pytest.raises(NoTinyModel, match="still has 1,024,0"):
        tiny_model_of(Original(WithTable, transformers.LlamaConfig(slots=10**6, num_hidden_layers=2)))


def test_the_command_starts_its_ranks_and_prints_a_table(tmp_path):
    words = ["verify", saved_config(tmp_path, "qwen3"), "--parallel_config", "tp=2,pp=2"]
    done = subprocess.run(
        [sys.executable, "-m", "hf_parallel.cli.main", *words], capture_output=True, text=True, cwd=ROOT, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "on 4 x cpu" in done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines() if line.endswith(" ok")] == ["padded", "packed"]


@pytest.mark.sweep
def test_the_command_uses_a_launcher_s_ranks(tmp_path):
    words = ["verify", saved_config(tmp_path, "llama"), "--parallel_config", "cp=2"]
    code, output = launch("-m", "hf_parallel.cli.main", *words, ranks=4)
    assert code == 0, output
    assert output.count("on 4 x cpu: dp_replicate=2, cp=2") == 1


def _without_gradient_sums():
    return mock.patch.object(Sharding, "all_reduce_gradients", lambda self, parameters: None)


def _with_wrong_plan():
    wrong = Attention(["query_key_value"], "dense", packing="stacked", head_size="head_size")
    return mock.patch.dict(registry._plans, gpt_neox=registry.Plan({"attention": wrong}))


def _without_padding_mask():
    build = KeyRanges.__init__
    return mock.patch.object(KeyRanges, "__init__", lambda self, first, stop, _, **more: build(self, first, stop, None))


def _without_document_mask():
    return mock.patch("hf_parallel.context_parallel.key_ranges.document_starts", lambda *_: None)


@pytest.mark.parametrize(
    ("fault", "family", "layout", "batch", "culprit"),
    [
        (_without_gradient_sums, "qwen3", "tp=2", "padded", "model.layers.7.self_attn.k_norm: the gradient of its"),
        (_with_wrong_plan, "gpt_neox", "tp=2", "padded", "gpt_neox.layers.0.attention.dense: its output"),
        (_without_padding_mask, "llama", "cp=2", "padded", "model.layers.0.self_attn.o_proj: its output"),
        (_without_document_mask, "llama", "cp=2", "packed", "model.layers.0.self_attn.o_proj: its output"),
    ],
)
def test_planted_faults_are_caught_and_located(pool, tmp_path, fault, family, layout, batch, culprit):
    def with_fault(*words):
        with fault():
            return command(*words)

    (code, printed), other = pool.run(2, with_fault, saved_config(tmp_path, family), "--parallel_config", layout)
    assert (code, other) == (1, (1, ""))
    assert f"On the {batch} batch, the first to differ from one process is {culprit}" in printed


def test_real_weights_are_read(pool, tmp_path):
    losses = []
    for scale in (1, 0.5):
        model = models.tiny_model("gpt2", resid_pdrop=0.5)
        model.lm_head.weight.data *= scale
        model.save_pretrained(tmp_path)
        (code, printed), _ = pool.run(2, command, tmp_path, "--parallel_config", "tp=2", "--real-weights")
        assert code == 0, printed
        losses.append(float(printed.split("padded")[1].split()[0]))
    assert losses[0] > losses[1]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("auto", "hf-parallel plan"),
        ("tq=2", "Unknown key 'tq'"),
        ("pp=2,pp_schedule=1f1b,pp_partition=3+4", "adds up to 7 blocks, but the model has 8"),
        ("tp=8,dp_shard=64", "accelerate launch"),
    ],
)
def test_a_bad_layout_is_one_line(tmp_path, layout, cause):
    code, printed = command(saved_config(tmp_path, "llama"), "--parallel_config", layout)
    assert (code, printed.count("\n")) == (2, 1)
    assert cause in printed


def test_an_unknown_model_or_flag_is_one_line(tmp_path, capsys):
    code, printed = command(tmp_path / "nothing", "--parallel_config", "tp=2")
    assert (code, printed.count("\n")) == (2, 1)
    assert "nothing" in printed
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "gpt2", "--parallel_config", "tp=2", "--timeout", "soon"])
    assert capsys.readouterr().err.count("\n") == 1


def test_help_does_not_wait_for_torch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from hf_parallel.cli.main import main; main(['verify', '--help'])"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True, timeout=60)
    assert "--real-weights" in printed
    assert printed.endswith("False\n")


def test_remote_code_runs_only_when_trusted(pool, tmp_path):
    (tmp_path / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    code, printed = command(tmp_path, "--parallel_config", "tp=2")
    assert (code, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in printed

    def trusting():
        with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", tempfile.mkdtemp(dir=tmp_path)):
            return command(tmp_path, "--parallel_config", "tp=2", "--trust-remote-code")

    (code, printed), _ = pool.run(2, trusting)
    assert code == 0, printed
    assert printed.startswith("OwnModel, a tiny model")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "head", "changes", "layout"),
    [
        ("bert", "MaskedLM", {}, "cp=2"),
        ("bert", "QuestionAnswering", {}, "pp=2"),
        ("distilbert", "TokenClassification", {}, "pp=2"),
        ("gemma", "SequenceClassification", {}, "tp=2,dp_shard=2"),
        ("t5", "Seq2SeqLM", {"decoder_start_token_id": 0}, "tp=2,pp=2"),
        ("vit", "ImageClassification", {}, "tp=2"),
        ("whisper", "SpeechSeq2Seq", {}, "pp=2"),
        ("llava", "ImageTextToText", {}, "pp=2"),
        ("mixtral", "CausalLM", {"output_router_logits": True}, "pp=2,dp_replicate=2,num_microbatches=2"),
        ("gemma3n_text", "CausalLM", {}, "tp=2"),  # Its last blocks reuse the keys of others.
        ("zamba", "CausalLM", {}, "pp=2"),  # Blocks on both stages share weights.
        ("phimoe", "CausalLM", {}, "tp=2"),
        ("llama", "CausalLM", {}, "dp_replicate=5"),
        ("llama", "CausalLM", {}, "pp=3,pp_schedule=dualpipev"),
        ("qwen2", "CausalLM", {}, "tp=2,cp=2,cp_method=ulysses,sequence_parallel=true"),
    ],
)
def test_other_heads_and_layouts(pool, family, head, changes, layout):
    assert set(pool.run(ranks_for(layout), fault_of, family, head, changes, layout)) == {None}


def test_a_micro_batch_of_one_document_is_split_as_its_packed_batch_was(pool):
    assert pool.run(2, fault_of, "llama", "CausalLM", {}, "cp=2,num_microbatches=4") == [None, None]


class Centre(torch.nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(0)


class Centring(transformers.LlamaForCausalLM):
    """Its rows meet in the third block, so micro-batches change its result."""

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[2].mlp = Centre()


class Checking(transformers.LlamaForCausalLM):
    """It fails on the stages that lack the embedding, and on no other."""

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        weight = self.model.embed_tokens.weight
        assert not weight.isnan().any(), "The embedding has overflowed."
        return super().forward(input_ids, attention_mask, labels=labels, **kwargs)


class Noisy(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.names = random.random(), numpy.random.rand()


class WithArgument(transformers.LlamaForCausalLM):
    def __init__(self, config, argument):
        super().__init__(config)


def case_of(kind, *arguments):
    return Case(prepare=lambda model: kind(model.config, *arguments))


def test_the_trainer_refuses_what_its_twin_gets_wrong(pool, tmp_path):
    message = refusal(pool, case_of(Centring), "pp=2")
    assert "model.layers.2.mlp: its output" in message
    assert "num_microbatches=1" in message
    assert "verify=False" in message
    pool.run(2, lambda: case_of(Centring).trainer(tmp_path, plugin_for("pp=2,verify=false")) and None)


def test_a_twin_that_fails_on_one_rank_is_refused_on_all(pool):
    assert "The embedding has overflowed" in refusal(pool, case_of(Checking), "pp=2,pp_schedule=1f1b")


def test_a_wrong_declaration_is_refused_for_a_tested_family(pool):
    wrong = Attention(["query_key_value"], "dense", packing="stacked", head_size="head_size")
    case = Case("gpt_neox", config={"num_hidden_layers": 12, "num_attention_heads": 4})
    message = refusal(pool, case, {"tp_size": 2, "plan": {"gpt_neox.layers.9.attention": wrong}})
    assert "gpt_neox.layers.9.attention.dense: its output" in message


def test_the_model_s_own_refusal_comes_first(pool):
    message = refusal(pool, case_of(Centring), "pp=2,pp_schedule=1f1b,pp_partition=3+4")
    assert message.startswith("pp_partition adds up to 7 blocks")


def test_the_check_leaves_no_trace_and_runs_once(pool):
    def check_twice():
        def state():
            generators = random.getstate(), numpy.random.get_state()[1:3], torch.get_rng_state().tolist()
            return str(generators), model.config.to_json_string(), len(ranks._groups()), logging.root.manager.disable

        model = models.with_lora(Noisy(models.tiny_config(num_hidden_layers=9)), lora_dropout=0.1)
        plan = {"model.layers.7.mlp": "data_parallel"}
        layout = ParallelConfig(tp_size=2, pp_size=2, pp_partition=[7, 2], plan=plan)
        before, verdicts = state(), []
        with mock.patch.object(
            preflight, "verify_tiny_model", lambda *a: verdicts.append(verify_tiny_model(*a)) or verdicts[-1]
        ):
            for _ in range(2):
                preflight.check_if_untested(model, layout, CPU, TIMEOUT, preflight.StepShape(1, 4))
        (verdict,) = verdicts
        return before, state(), verdict

    for before, after, verdict in pool.run(4, check_twice):
        assert after == before
        assert 7 in verdict.tiny.blocks
        assert all("lora" in name for name in verdict.comparisons[0].gradient_errors)


def test_training_follows_the_check_under_fsdp(pool):
    assert_parity(pool, Case("gemma", config={"num_key_value_heads": 2}), "tp=2,dp_shard=2")


@pytest.mark.parametrize(
    ("case", "layouts", "cause"),
    [
        (case_of(WithArgument, 1), ["tp=2", "pp=2"], "no tiny model of it can be made .* 'argument'"),
        (
            case_of(Centring),
            ["tp=2,num_microbatches=2", "pp=2,num_microbatches=1"],
            "depends on how the global batch is split",
        ),
    ],
)
def test_what_cannot_be_checked_or_was_asked_for_is_warned_of_once(pool, tmp_path, case, layouts, cause):
    def warnings():
        with mock.patch.object(preflight.logger, "warning") as warning:
            for layout in layouts:
                case.trainer(tmp_path, plugin_for(layout))
        return [call.args[0] % call.args[1:] for call in warning.call_args_list]

    (warning,), others = pool.run(2, warnings)
    assert re.search(cause, warning)
    assert not others


def test_what_counts_as_tested():
    assert all(preflight.is_tested(models.tiny_model(name), ParallelConfig(tp_size=2)) for name in models.CONFIGS)
    llama, tp = models.tiny_model(), ParallelConfig(tp_size=2)
    assert preflight.is_tested(llama, tp)
    assert preflight.is_tested(models.with_lora(models.tiny_model()), tp)
    assert preflight.is_tested(Noisy(llama.config), ParallelConfig(dp_shard_size=2))
    assert not preflight.is_tested(Noisy(llama.config), tp)
    assert not preflight.is_tested(models.tiny_model("gemma"), tp)
    assert not preflight.is_tested(models.tiny_model(base_model_tp_plan={"layers.*.mlp.up_proj": "colwise"}), tp)
    with mock.patch.dict(registry._plans):
        registry.register_plan("llama", {"up_proj": "colwise"})
        assert not preflight.is_tested(llama, tp)


def test_the_page_of_models_meets_its_targets_and_has_none_that_is_wrong():
    tp, cp, pp = zip(*sweep_models.read_rows(ROOT / "docs" / "models.md").values(), strict=True)
    assert {cell.partition(":")[0] for cell in (*tp, *cp, *pp)} == {"verified", "refused", "no tiny model"}
    assert all(cells.count("verified") >= least for cells, least in ((tp, 100), (cp, 90), (pp, 130)))


@pytest.mark.sweep
def test_the_sweep_merges_its_rows_into_the_page(pool, tmp_path):
    page = tmp_path / "models.md"
    for model_type in ("mamba", "gemma"):
        pool.run(2, sweep_models.sweep, [model_type], page)
    rows = sweep_models.read_rows(page)
    assert rows["gemma"] == ["verified"] * 3
    assert "Conv1d" in rows["mamba"][1]
