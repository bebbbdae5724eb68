"""What ranks send, and that they compute meanwhile: from the recorded order of their calls."""

import dataclasses
import re
import tempfile

import pytest
import torch
import transformers

from hf_parallel.distributed import buckets
from tests.support import models
from tests.support.calls import recorded_calls
from tests.support.parity import Case, plugin_for, ranks_for

WIDTH, BLOCKS = 24, 4
CASE = Case(config={"num_key_value_heads": 6}, train_data=models.samples([12] * 16), args={"bf16": True})
LETTERS = {"all-reduce": "R", "all-gather": "G", "reduce-scatter": "S", "product": "x", "wait": "w"}


def _second_step(case, layout):
    class FromTheSecond(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            calls.clear()

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "_SENT_ALONE", 1)
        trainer = case.trainer(folder, plugin_for(layout))
        trainer.add_callback(FromTheSecond())
        with recorded_calls() as calls:
            trainer.train()
    return calls


def _spelled(calls, *, backward):
    return "".join(LETTERS[name] for name, in_backward, _ in calls if in_backward == backward)


@pytest.mark.parametrize(
    ("layout", "attention", "mlp", "count"),
    [
        ("tp=3", "xxxRxxxw", "xxRxxw", 4),
        # The input is gathered beside its gradient's products, and that is scattered beside the weights'.
        ("tp=3,sequence_parallel=true", "GxxxSwxxxw", "GxxSwxxw", 10),
    ],
)
def test_an_inputs_gradient_is_reduced_in_bf16_beside_the_weights_gradients(pool, layout, attention, mlp, count):
    for calls in pool.run(3, _second_step, CASE, layout):
        assert len(re.findall(f"{mlp}[xGw]*?{attention}", _spelled(calls, backward=True))) == BLOCKS
        activations = [t for name, _, t in calls if LETTERS[name] in "RGS" and t.numel() == 8 * 12 * WIDTH]
        narrow = sum(tensor.dtype == torch.bfloat16 for tensor in activations)
        assert narrow == count * BLOCKS + 1  # and the head's input
        assert len(activations) - narrow <= 3  # the embedding's output, and where the blocks begin and end


_IN_BF16 = dataclasses.replace(CASE, prepare=lambda model: model.bfloat16(), args={}, batch=6, eval_batch=6)
_IN_BF16.train_data = models.samples([12] * 12)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (CASE, "cp=2"),
        (CASE, "pp=2,dp_replicate=2,pp_schedule=zbv"),
        (CASE, "dp_shard=2,dp_replicate=2"),
        (_IN_BF16, "dp_replicate=3"),
        pytest.param(CASE, "tp=2,dp_replicate=2", marks=pytest.mark.sweep),
        pytest.param(CASE, "pp=2,dp_replicate=2,pp_schedule=1f1b", marks=pytest.mark.sweep),
        pytest.param(CASE, "pp=2,cp=2,pp_schedule=interleaved", marks=pytest.mark.sweep),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_replicas_all_reduce_while_gradients_are_still_computed(pool, case, layout):
    for calls in pool.run(ranks_for(layout), _second_step, case, layout):
        last = max(place for place, (name, *_) in enumerate(calls) if name == "product")
        matrices = [
            place
            for place, (name, _, tensor) in enumerate(calls)
            if name == "all-reduce" and tensor.ndim == 2 and tensor.dtype == torch.float32
        ]
        assert sum(place < last for place in matrices) >= 0.45 * len(matrices) > 0


@pytest.mark.parametrize("tied", [False, True])
def test_fsdp_prefetches_bf16_blocks_and_reduces_an_untied_head_first(pool, tied):
    case = dataclasses.replace(CASE, config={"tie_word_embeddings": tied})
    for calls in pool.run(2, _second_step, case, "dp_shard=2"):
        weights = [
            call for call in calls if call[0] == "product" or (call[0] != "wait" and call[2].is_floating_point())
        ]
        forward, backward = (re.sub("x+", "x", _spelled(weights, backward=each)) for each in (False, True))
        # The root, the embedding and two blocks; each later gather starts before the block in front of it computes.
        assert forward.startswith("GGG" + "xG" * 2 + "x" if tied else "GGGG" + "xG" * 3 + "x")
        # The head is reduced before any block computes; the root and the embedding at the end.
        head = "Gx?" if tied else "x?GS"  # On a rank with many labels, the forward pass found its gradient.
        assert re.fullmatch(head + "GxS" * 3 + "xS" + ("S" if tied else "SS"), backward)
        dtypes = [(name, tensor.dtype) for name, _, tensor in weights if name != "product"]
        assert dtypes.count(("all-gather", torch.bfloat16)) == 2 * BLOCKS
        assert ("reduce-scatter", torch.bfloat16) not in dtypes
