"""In the long-context recipe no document sees another, also in a model with scans or convolutions."""

import json
import sys
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch

from tests.recipes.test_task_recipes import letters, run_script
from tests.support import models
from tests.support.launching import ROOT
from tests.support.parity import assert_close

sys.path.insert(0, str(ROOT / "recipes"))
import long_context
from long_context import KERNELS, LongContext, collate, collate_with_boundaries, pack

RECIPE = LongContext(pack, collate)
CPU, GPU = torch.device("cpu"), torch.device("cuda")
DOCUMENTS = [row["input_ids"] for row in models.samples([5, 7, 3, 4, 2])]
RELATIVES = {
    "qwen3_5_moe_text": models.HYBRIDS["qwen3_5_text"]
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 6, "mamba_d_head": 8, "mamba_d_state": 4},
    "lfm2_moe": models.HYBRIDS["lfm2"] | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def tiny(family):
    return models.tiny_model(family, **RELATIVES.get(family, {})).eval()


def _by_document(stock, dim, tokens, mark, *args, **kwargs):
    """Like the kernel, it reads only its own `mark` of the boundaries. `tokens` names the arguments that have them."""
    marks = {name: kwargs.pop(name, None) for name in ("seq_idx", "cu_seqlens")}
    edges = [0, args[0].shape[dim]]
    if (given := marks[mark]) is not None:
        assert given.dtype == torch.int32 and len(args[0]) == 1
        edges[1:1] = (given[0].diff().nonzero()[:, 0] + 1 if mark == "seq_idx" else given[1:-1]).tolist()
    results = []
    for start, stop in pairwise(edges):
        every = {**dict(enumerate(args)), **kwargs}
        every = {key: x.narrow(dim, start, stop - start) if key in tokens else x for key, x in every.items()}
        results.append(stock(*[every.pop(number) for number in range(len(args))], **every))
    if isinstance(results[0], tuple):
        return torch.cat([each[0] for each in results], dim), None
    return torch.cat(results, dim)


@contextmanager
def stand_in_kernels(model):
    file = vars(sys.modules[type(model).__module__])
    kernels = {
        "causal_conv1d_fn": (2, {0}, "seq_idx"),
        "torch_chunk_gated_delta_rule": (1, {0, 1, 2, "g", "beta"}, "cu_seqlens"),
        "mamba2_chunk_scan": (1, {0, 1, 3, 4}, "seq_idx"),
    }
    changes = {name: partial(_by_document, file[name], *how) for name, how in kernels.items() if name in file}
    with mock.patch.dict(file, changes | {"mamba2_split_conv1d_scan_combined": lambda *args, **kwargs: None}):
        yield


def _loss(model, recipe):
    columns = recipe.blocks(DOCUMENTS, 12)
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return model(**recipe.collate(rows), use_cache=False).loss


def _loss_of_each_alone(model):
    rows = [torch.tensor([ids]) for ids in DOCUMENTS]
    total = sum(model(row, labels=row, use_cache=False).loss * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


@pytest.mark.sweep
@pytest.mark.parametrize("family", [*KERNELS, "jamba"])
@torch.no_grad()
def test_the_loss_is_that_of_each_document_alone(family):
    model = tiny(family)
    expected = _loss_of_each_alone(model)
    with pytest.raises(AssertionError):
        assert_close(_loss(model, RECIPE), expected, "positions alone")
    assert_close(_loss(model, RECIPE.for_model(model, CPU)), expected, "without kernels")
    with stand_in_kernels(model), mock.patch.object(long_context, "import_module"):
        recipe = RECIPE.for_model(model, GPU)
        assert (recipe.collate is collate_with_boundaries) == (family != "jamba")
        assert_close(_loss(model, recipe), expected, "with kernels")


@pytest.mark.sweep
def test_a_kernel_that_does_not_load_is_named():
    with mock.patch.object(long_context, "import_module", side_effect=[None, ImportError("undefined symbol")]):
        assert "causal_conv1d and fla (undefined symbol)" in long_context.obstacle_to_packing("qwen3_next", GPU)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *[(family, {}) for family in ("llama", "gpt2", "gemma2", "gpt_oss", "gemma3")],
        ("granitemoehybrid", {"layer_types": ["attention"] * 4}),
    ],
)
def test_other_models_are_packed_by_positions(family, changes):
    assert RECIPE.for_model(models.tiny_model(family, **changes), CPU) is RECIPE


def _run_with_kernels(family, flags):
    """The recipe's choice is the one that it makes on a GPU."""
    import causal_lm

    build = causal_lm.build_trainer
    recipe = causal_lm.Recipe(pack, collate_with_boundaries)
    with (
        stand_in_kernels(tiny(family)),
        mock.patch.object(causal_lm, "build_trainer", lambda *given, **_: build(*given, recipe)),
    ):
        return run_script("long_context.py", flags)


@pytest.mark.sweep
@pytest.mark.parametrize("has_kernels", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_two_context_ranks_log_the_losses_of_one(pool, tmp_path, family, has_kernels):
    tiny(family).save_pretrained(tmp_path / "model")
    letters().save_pretrained(tmp_path / "model")
    texts = [("the quick brown fox " * 3)[number:][: number * 7 % 41 + 1] for number in range(20)]
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    flags = ["--model_name_or_path", tmp_path / "model", "--train_file", tmp_path / "texts.json", "--block_size", 32]
    flags += ["--per_device_train_batch_size", 2, "--optim", "sgd", "--learning_rate", 0.1, "--output_dir", tmp_path]
    run = partial(_run_with_kernels, family) if has_kernels else partial(run_script, "long_context.py")
    losses = []
    for ranks in (1, 2):
        figures, *_ = pool.run(ranks, run, [*flags, "--parallel_config", f"cp={ranks}"])
        history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
        losses.append([*(entry["loss"] for entry in history if "loss" in entry), *figures["loss"]])
    assert len(losses[0]) == 6
    assert_close(losses[1], losses[0], "losses")
