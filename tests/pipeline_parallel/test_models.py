"""Any stack of blocks runs as a pipeline, by its own `forward`; and how it is partitioned into stages."""

from functools import partial

import pytest
import torch
from torch import nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.pipeline_parallel.assignment import StageAssigner
from hf_parallel.pipeline_parallel.partition import Cost
from hf_parallel.pipeline_parallel.schedules import SCHEDULES
from hf_parallel.pipeline_parallel.simulator import step_time
from tests.support import models
from tests.support.losses import with_loss
from tests.support.media import media_case
from tests.support.parity import Case, assert_parity, largest_share, plugin_for, refusal

DEEP = {"num_hidden_layers": 4}
KINDS = {
    "encoder": Case("bert", config=DEEP),
    "pooled encoder": Case("roberta", "SequenceClassification", config=DEEP, predict=True),
    "ViT": Case("vit", config=DEEP, predict=True),
    "T5": Case("t5"),
    "BART": Case("bart"),
    "Whisper": Case("whisper"),
    "vision and language": Case("llava"),
    "a decoder without a plan": Case("cohere"),
}


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_equals_one_process(pool, kind, schedule):
    assert largest_share(assert_parity(pool, KINDS[kind], f"pp=2,pp_schedule={schedule}"), KINDS[kind]) < 0.8


@pytest.mark.parametrize("sizes", ["1+3", "3+1"])
@pytest.mark.parametrize("kind", ["T5", "BART", "Whisper"])
@pytest.mark.sweep
def test_an_encoder_and_a_decoder_can_be_partitioned_anywhere(pool, kind, sizes):
    assert_parity(pool, KINDS[kind], f"pp=2,pp_partition={sizes}")


CHECKPOINTED = {"activation_checkpointing": True}


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (KINDS["T5"], "pp=4"),
        (KINDS["T5"], "pp=2,pp_schedule=interleaved,tp=2"),
        (Case("t5", args=CHECKPOINTED), "pp=2,pp_schedule=dualpipev,dp_shard=2"),
        (Case("bart", "SequenceClassification", prepare=models.with_lora), "pp=3"),
        (Case("fnet", "MaskedLM"), "pp=2"),  # It runs a pooler whose output it drops.
        (KINDS["encoder"], "pp=2,pp_schedule=gpipe,cp=2"),
        (Case("llava", args=CHECKPOINTED), "pp=2,pp_schedule=zbv,dp_shard=2"),
        (KINDS["vision and language"], "pp=2,tp=2"),
    ],
)
@pytest.mark.sweep
def test_with_other_axes_and_schedules(pool, case, layout):
    assert_parity(pool, case, layout)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llava", "pp=2"), ("qwen3_vl", "pp=2,pp_schedule=1f1b"), ("qwen3_vl", "pp=2,pp_schedule=zbv")],
)
@pytest.mark.sweep
def test_rows_with_different_numbers_of_images(pool, family, layout):
    assert_parity(pool, media_case(family, [2, 0, 1], accumulation=2), layout)


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2,dp_shard=2"])
@pytest.mark.sweep
def test_a_data_rank_or_a_whole_step_without_images(pool, layout):
    args = {"train_sampling_strategy": "sequential", "max_steps": 3}
    assert_parity(pool, media_case("llava", [1, 0, 0, 0, 0], batch=2, eval_batch=2, args=args), layout)


@pytest.mark.sweep
def test_the_tower_lies_on_the_first_stage_alone(pool):
    last, first = assert_parity(pool, KINDS["vision and language"], "pp=2,pp_schedule=1f1b")
    assert any("vision_tower" in name for name in first["shapes"])
    assert not any("vision_tower" in name or "projector" in name for name in last["shapes"])


def test_image_features_that_a_later_stage_needs_are_refused(pool):
    def feeding_every_block(model):
        features = []
        model.model.multi_modal_projector.register_forward_hook(lambda *call: features.append(call[-1].mean()))
        rotary = model.model.language_model.rotary_emb
        rotary.register_forward_hook(lambda _, args, tables: (tables[0] + features.pop(), tables[1]))
        return model

    assert "lies on another stage" in refusal(pool, Case("llava", prepare=feeding_every_block), "pp=2,pp_schedule=1f1b")


class Block(nn.Module):
    def __init__(self, writes=False, reads=False):
        super().__init__()
        self.linear, self.writes, self.reads = nn.Linear(24, 24), writes, reads

    def forward(self, hidden, notes):
        hidden = hidden + self.linear(hidden).tanh() + (notes["note"] if self.reads else 0)
        self.kept = hidden.square().mean() if self.training else 0
        if self.writes:
            notes["note"] = hidden.sin()
        return hidden


class Skipping(nn.Module):
    """The first block's output skips to the head, and the second leaves the third a note."""

    def __init__(self):
        super().__init__()
        self.head, self.embedding = nn.Linear(24, 67), nn.Embedding(67, 24)
        self.blocks = nn.ModuleList([Block(), Block(writes=True), Block(reads=True), Block()])

    def forward(self, input_ids, attention_mask, labels):
        outputs, notes = [self.embedding(input_ids)], {}
        for block in self.blocks:
            outputs.append(block(0.9 * outputs[-1], notes))
        logits = self.head(outputs[1] * outputs[-1])
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def _skipping(_):
    torch.manual_seed(0)
    return Skipping()


def test_what_skips_blocks_is_carried_and_no_stage_boundary_falls_on_a_side_channel(pool):
    assert_parity(pool, Case(prepare=_skipping), "pp=3")
    message = refusal(pool, Case(prepare=_skipping), "pp=2,pp_partition=2+2")
    assert "blocks.1 hands blocks.2 a tensor outside its results" in message
    assert "cannot be partitioned into so many" in refusal(pool, Case(prepare=_skipping), "pp=4")


class WithMoreLosses(Skipping):
    def __init__(self, kept_in_blocks):
        super().__init__()
        self.blocks, self.kept_in_blocks = nn.ModuleList(Block() for _ in range(4)), kept_in_blocks
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, input_ids, attention_mask, labels=None):
        outputs = [self.embedding(input_ids)]
        for block in self.blocks:
            outputs.append(block(outputs[-1], {}))
        logits = self.head(outputs[-1])
        if labels is None:
            return {"logits": logits}
        early = self.head(outputs[1]) / self.temperature
        loss = sum(nn.functional.cross_entropy(each.flatten(0, 1), labels.flatten()) for each in (logits, early))
        return {"loss": loss + (self.kept_in_blocks and self.blocks[0].kept), "logits": logits}


def test_what_only_the_loss_of_a_users_model_needs_is_carried_or_refused(pool):
    def case(kept_in_blocks):
        return Case(prepare=lambda _: (torch.manual_seed(0), WithMoreLosses(kept_in_blocks))[1])

    assert_parity(pool, case(False), "pp=2")
    assert "blocks.0 hands the head a tensor outside its results" in refusal(pool, case(True), "pp=2")


@pytest.mark.sweep
def test_a_loss_that_reads_from_another_stage_is_refused(pool):
    def by_weight(trainer, model, inputs):
        return (outputs := model(**inputs)).loss + model.model.embed_tokens.weight.norm(), outputs

    def by_block(trainer, model, inputs):
        return (outputs := model(**inputs)).loss + model.model.layers[0].mlp.up_proj.weight.norm(), outputs

    def by_hook(trainer, model, inputs):
        seen = []
        with model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[-1].sum())):
            return (outputs := model(**inputs)).loss + sum(seen), outputs

    assert_parity(pool, Case(subclass=with_loss(by_weight)), "pp=2,pp_schedule=1f1b")
    assert "lies on another stage" in refusal(pool, Case(subclass=with_loss(by_block)), "pp=2,pp_schedule=1f1b")
    assert "model.layers.0 has a forward hook" in refusal(pool, Case(subclass=with_loss(by_hook)), "pp=2")


def _assignment(model, microbatches=8, recomputes=False, **options):
    return StageAssigner(ModelStructure(model)).assign(
        ParallelConfig(**{"pp_size": 2, **options}), StepShape(microbatches, recomputes=recomputes)
    )


def _sizes(model, **options):
    return [len(places) for places in _assignment(model, **{"pp_schedule": "1f1b", **options}).stages]


def test_the_head_frozen_parts_and_memory_move_the_stage_boundary():
    def llama(**changes):
        return models.tiny_model(num_hidden_layers=12, **changes)

    assert _sizes(llama()) == [6, 6]
    assert _sizes(llama(vocab_size=800)) == [8, 4]
    frozen = llama().requires_grad_(False)
    frozen.model.layers[6:].requires_grad_(True)
    assert _sizes(frozen) == [8, 4]
    assert _sizes(llama(head="SequenceClassification", vocab_size=8000)) == [4, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp_partition": [1, 2]}, r"adds up to 3 blocks, but the model has 4.*pp_partition=\[2, 2\]"),
        ({"pp_partition": [2, 2], "pp_schedule": "zbv"}, "makes 4 stages, but pp_partition has 2"),
        ({"pp_partition": [0, 4]}, "at least 1 block"),
        ({"pp_size": 3, "pp_schedule": "zbv"}, "only 4 blocks. Use pp_schedule='1f1b'"),
    ],
)
def test_bad_partitions(options, message):
    with pytest.raises(ValueError, match=message):
        _assignment(models.tiny_model(), **options)


def test_a_block_that_runs_twice_is_refused():
    with pytest.raises(ValueError, match="runs more than once"):
        _assignment(models.tiny_model("albert", "MaskedLM", embedding_size=8))


def test_auto_takes_the_fastest_schedule_for_the_model_and_global_batch():
    model = models.tiny_model(num_hidden_layers=16)
    assert _assignment(model).schedule == "zbv"
    assert _assignment(model, pp_size=4, microbatches=1, recomputes=True).schedule == "1f1b"
    assert _assignment(models.tiny_model(num_hidden_layers=3)).schedule == "1f1b"
    assert _assignment(model, pp_partition=[9, 7]).schedule == "1f1b"


@pytest.mark.parametrize(("schedule", "bubble"), [("gpipe", 3), ("1f1b", 3), ("interleaved", 3 / 2), ("zbv", 3 / 6)])
def test_times_on_paper_are_the_known_ones(schedule, bubble):
    """In units of a rank's work on one micro-batch, for 4 ranks."""
    per_rank = SCHEDULES[schedule].stages_per_rank
    stages = [Cost(*[1 / (3 * per_rank)] * 3)] * (4 * per_rank)
    assert step_time(SCHEDULES[schedule], stages, 16) == pytest.approx(16 + bubble)


def test_the_dry_run_leaves_no_trace():
    model, calls = models.tiny_model("t5"), []
    state = torch.get_rng_state()
    for module in model.modules():
        module.register_forward_hook(lambda *call: calls.append(call))
    before = [dict(vars(module)) for module in model.modules()]
    _assignment(model)
    assert not calls
    assert [dict(vars(module)) for module in model.modules()] == before
    assert torch.equal(torch.get_rng_state(), state)


def _without_adapters(copied, layout, folder):
    case = Case(config={"tie_word_embeddings": True}, prepare=partial(models.with_lora, modules_to_save=[copied]))
    trainer = case.trainer(folder, layout and plugin_for(layout))
    with trainer.model.disable_adapter():
        return trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("copied", ["embed_tokens", "lm_head", "norm"])
@pytest.mark.sampled
def test_with_adapters_off_a_stage_may_need_a_weight_that_lies_on_another(pool, tmp_path, copied):
    losses = pool.run(2, _without_adapters, copied, "pp=2,pp_schedule=1f1b", tmp_path)
    assert losses == pytest.approx([_without_adapters(copied, None, tmp_path)] * 2, rel=1e-5)
