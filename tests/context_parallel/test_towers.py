"""Vision-language and audio-language models give one process's result, and ranks share the towers' work."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hf_parallel.context_parallel import towers
from hf_parallel.parallelize.hidden_states import HiddenStates
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import checksum
from hf_parallel.utils.rng import seeded
from tests.support import models
from tests.support.losses import IN_ORDER, with_loss
from tests.support.media import media_case
from tests.support.parity import assert_parity, plugin_for, reference

CASES = {family: media_case(family) for family in ("qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llava", "qwen2_audio")}
UNCHECKED = ",verify=false"  # These tests are the check.
GRANITE, SEQUENCE = media_case("granite4_vision"), "tp=2,sequence_parallel=true"
SHARED = {  # each with the first layer of its tower
    "qwen3_vl": (CASES["qwen3_vl"], "visual.patch_embed"),
    "mistral3": (media_case("mistral3"), "vision_tower.patch_conv"),
    "phi4_multimodal": (media_case("phi4_multimodal"), "embed_tokens_extend.image_embed.img_processor.embeddings"),
}
LAYOUTS = ["cp=2", "cp=3", "cp=2,tp=2", "cp=2,pp=2", "cp=2,dp_shard=2", SEQUENCE]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", CASES)
@pytest.mark.sampled(every_axis=False)
def test_rows_with_and_without_images(pool, family, layout):
    assert_parity(pool, CASES[family], layout + UNCHECKED)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.sweep
def test_left_padding_ulysses_and_activation_checkpointing(pool, family):
    case = media_case(family, side="left", args={"activation_checkpointing": True})
    assert_parity(pool, case, "cp=2,cp_method=ulysses" + UNCHECKED)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.sweep
def test_later_stages_get_the_image_features_for_their_per_layer_inputs(pool, schedule):
    text = models.OTHERS["gemma4"]["text_config"] | {"num_kv_shared_layers": 2 * (schedule == "1f1b")}
    case = media_case("gemma4", config={"text_config": text}, accumulation=2)
    ranks = assert_parity(pool, case, f"pp=2,pp_schedule={schedule}")
    assert sum(any("vision_tower" in name for name in rank["shapes"]) for rank in ranks) == 1


@pytest.mark.parametrize("layout", ["cp=2", SEQUENCE, f"cp=2,{SEQUENCE}"])
@pytest.mark.sampled(every_axis=False)
def test_features_that_are_added_in_the_loop_over_the_blocks(pool, layout):
    assert_parity(pool, GRANITE, layout + UNCHECKED)


@pytest.mark.parametrize("layout", ["cp=3", "cp=2,dp_shard=2", "cp=2,pp=2,pp_schedule=1f1b"])
@pytest.mark.sweep
def test_added_features_with_activation_checkpointing(pool, layout):
    case = media_case("granite4_vision", config={"spatial_target_layers": [2]}, accumulation=2)
    case.args = {"activation_checkpointing": True}
    assert_parity(pool, case, layout + UNCHECKED)


@pytest.mark.sweep
def test_hidden_states_are_all_gathered_only_where_features_are_added(pool, tmp_path):
    def all_gathers():
        trainer = GRANITE.trainer(tmp_path, plugin_for("cp=2" + UNCHECKED), max_steps=1, **IN_ORDER)
        with mock.patch.object(HiddenStates, "whole", autospec=True, side_effect=HiddenStates.whole) as whole:
            trainer.train()
        return whole.call_count

    assert pool.run(2, all_gathers) == [2, 2]  # before the blocks 1 and 4, of 6


@pytest.mark.parametrize("layout", ["cp=2", "cp=3", "cp=2,dp_shard=2", "cp=2,pp=2"])
@pytest.mark.parametrize("family", ["mistral3", "phi4_multimodal"])
@pytest.mark.sweep
def test_towers_that_return_one_row_or_have_no_method_for_features(pool, family, layout):
    assert_parity(pool, SHARED[family][0], layout + UNCHECKED)


def _patches_in_the_tower(case, embedding, layout, folder):
    trainer, seen = case.trainer(folder, plugin_for(layout), max_steps=1, **IN_ORDER), []
    patches = trainer.model.model.get_submodule(embedding)
    patches.register_forward_hook(lambda _, args, output: seen.append(len(output) * torch.is_grad_enabled()))
    trainer.train()
    return sum(seen)


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("mistral3", "phi4_multimodal"))]
)
def test_each_context_rank_runs_the_tower_on_its_share_of_the_patches(pool, tmp_path, family):
    (whole,) = pool.run(1, _patches_in_the_tower, *SHARED[family], "dp_replicate=1", tmp_path)
    shares = pool.run(2, _patches_in_the_tower, *SHARED[family], "cp=2" + UNCHECKED, tmp_path)
    assert sum(shares) == whole > 0
    assert max(shares) <= 0.6 * whole


def test_no_rank_gets_only_the_images_of_zeros_that_stand_for_rows_of_text():
    pixels = torch.tensor([0, 1, 0, 0, 1, 0]).view(6, 1, 1, 1, 1)
    assert towers._shares(list(range(7)), towers._real_entries(pixels, 6), 3) == [range(4), range(4, 4), range(4, 6)]


class _Centred(torch.nn.Module):
    def forward(self, features):
        return features - features.mean(0) / 2


def _with_images_that_meet(model):
    model.model.multi_modal_projector.act = _Centred()
    return model


@pytest.mark.sweep
def test_a_tower_whose_images_meet_is_run_whole(pool):
    assert_parity(pool, media_case("llava", prepare=_with_images_that_meet), "cp=2" + UNCHECKED)


def _spread(trainer, model, inputs):
    labels = inputs.pop("labels")
    outputs = model(**inputs)
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.sum(1).square().mean().sqrt(), {"logits": outputs.logits}


@pytest.mark.parametrize("layout", ["cp=2", "cp=2,dp_shard=2"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
@pytest.mark.sweep
def test_a_loss_that_needs_the_global_batch(pool, family, layout):
    assert_parity(pool, media_case(family, subclass=with_loss(_spread), accumulation=2), layout + UNCHECKED)


def _with_hidden_states(trainer, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    weights = inputs["attention_mask"] * inputs["attention_mask"].cumsum(1)
    states = torch.stack(outputs.hidden_states).square().mean((0, -1))
    return outputs.loss + (states * weights).sum() / weights.sum(), {"logits": outputs.logits}


@pytest.mark.parametrize("family", ["granite4_vision", "qwen3_vl", "phi4_multimodal"])
@pytest.mark.sweep
def test_a_loss_sees_whole_hidden_states(pool, family):
    case = media_case(family, subclass=with_loss(_with_hidden_states), args={"learning_rate": 0.01})
    assert_parity(pool, case, "cp=2" + UNCHECKED)


def _training_only(part, model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(part in name)
    return model


TRAINED = {
    "all": lambda model: model,
    "the projector": partial(_training_only, "projector"),
    "adapters": partial(models.with_lora, target_modules=["q_proj", "fc1"]),
}


@pytest.mark.parametrize("layout", ["dp_shard=2", "dp_shard=2,cp=2,cp_shard_weights=true"])
@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.sampled(every_axis=False)
def test_a_sharded_tower_runs_also_where_there_is_no_image(pool, trained, layout):
    case = media_case("llava", [2, 0, 0, 1, 0, 0], batch=2, eval_batch=2, prepare=TRAINED[trained])
    case.args = IN_ORDER | {"max_steps": 2}
    assert_parity(pool, case, layout + UNCHECKED)


def _seeded_by_clip(model):
    """Ranks have their own random streams. Here the clip decides, so that one process skips the same blocks."""

    def run(forward, features, attention_mask=None, **kwargs):
        states = []
        for clip in features.split(1):  # None is padded.
            with seeded(checksum(clip), clip.device):
                states.append(forward(clip, **kwargs).last_hidden_state)
        return BaseModelOutputWithPooling(last_hidden_state=torch.cat(states))

    around_forward(model.model.audio_tower, run)
    return model


@pytest.mark.sweep
def test_data_ranks_may_skip_different_blocks_of_a_tower(pool):
    tower = models.OTHERS["qwen2_audio"]["audio_config"] | {"encoder_layerdrop": 0.7, "encoder_layers": 4}
    options = {"batch": 2, "eval_batch": 2, "prepare": _seeded_by_clip}
    case = media_case("qwen2_audio", (1,), config={"audio_config": tower}, **options)
    case.args = IN_ORDER | {"max_steps": 4}
    assert_parity(pool, case, "dp_shard=2")
    tower_blocks = [
        sum("audio_tower" in name and "fc1.weight" in name for name in step) for step in reference(case)["gradients"]
    ]
    assert any(0 < count < 4 for count in tower_blocks)  # In that step, neither rank ran one of them.


def test_each_block_of_a_tower_is_gathered_on_its_own(pool, tmp_path):
    def units():
        tower = CASES["qwen3_vl"].trainer(tmp_path, plugin_for("dp_shard=2")).model.model.visual
        return [isinstance(block, FSDPModule) for block in (*tower.blocks, *tower.deepstack_merger_list)]

    assert pool.run(2, units) == [[True, True, False]] * 2  # Some models call such a list from outside the tower.


def test_a_tower_counts_in_the_balance_of_stages(pool, tmp_path):
    def blocks_in_the_first_stage(depth):
        config = {"vision_config": models.OTHERS["llava"]["vision_config"] | {"num_hidden_layers": depth}}
        config["text_config"] = models.OTHERS["llava"]["text_config"] | {"num_hidden_layers": 8}
        trainer = media_case("llava", config=config).trainer(tmp_path, plugin_for("pp=2,pp_schedule=1f1b" + UNCHECKED))
        return len(trainer._parallel.decisions.assignment.stages[0])

    assert pool.run(2, lambda: [blocks_in_the_first_stage(depth) for depth in (2, 8)])[0] == [3, 1]
