"""A hook that uses what one on another pipeline stage has kept is refused by name. A common log is not."""

import logging
import re
from functools import partial

import pytest
import torch

from tests.support import models
from tests.support.parity import Case, assert_parity, refusal

VECTOR = torch.linspace(-1, 1, 24)


def test_a_hook_finds_its_block_in_the_list_of_a_running_pipeline(pool):
    def prepare(model):
        blocks = model.model.layers
        for block in blocks:
            block.register_forward_hook(lambda module, args, output: output + VECTOR * (module is blocks[1]))
        return model

    assert_parity(pool, Case(prepare=prepare), "pp=2")


def _with_a_hook_that_waits(model):
    kept = {}

    def use(module, args, output):
        return output + kept["mean"] if kept else None

    model.model.layers[0].register_forward_hook(lambda _, args, output: kept.update(mean=output.mean(1, keepdim=True)))
    model.model.layers[3].register_forward_hook(use)
    return model


def _with_a_value_on_a_module(model):
    first = model.model.layers[0].mlp
    first.register_forward_hook(lambda module, args, output: setattr(module, "kept", output))
    model.model.layers[3].mlp.register_forward_hook(lambda module, args, output: output + first.kept)
    return model


def _with_a_value_on_the_model(model):
    def use(module, args, output):
        if hasattr(model, "early"):
            output += model.early

    model.model.layers[0].register_forward_hook(lambda _, args, output: setattr(model, "early", output.detach()))
    model.model.layers[3].register_forward_hook(use)
    return model


def _with_one_function_in_both_roles(model):
    kept = {}

    def hook(module, args, output):
        if module is model.model.layers[0]:
            kept["early"] = output
        return output + kept.pop("early") if module.self_attn.layer_idx and kept else None

    for number in (0, 3):
        model.model.layers[number].register_forward_hook(hook)
    return model


class _Skip:
    previous = 0

    def __call__(self, module, args, output):
        previous, self.previous = self.previous, output.detach() * (module.self_attn.layer_idx < 3)
        return output + previous if module.self_attn.layer_idx else None


def _with_one_hook_on_every_block(model):
    hook = _Skip()
    for block in model.model.layers:
        block.register_forward_hook(hook)
    return model


def _with_a_number_from_block_to_block(model):
    kept = {"peak": 1.0}

    def hook(module, args, output):
        before, kept["peak"] = kept["peak"], output.abs().max().item()
        return output / before if module.self_attn.layer_idx else None

    for block in model.model.layers:
        block.register_forward_hook(hook)
    return model


def _with_a_hook_that_logs_while_it_waits(model):
    def keep(kept, module, args, output):
        kept["scale"] = output.std().item()

    def use(module, args, output, state):
        state["calls"] = state.get("calls", 0) + 1
        if "scale" in state:
            output.mul_(state["scale"])

    model.model.layers[0].register_forward_hook(partial(keep, common := {}))
    model.model.layers[3].register_forward_hook(partial(use, state=common))
    return model


def _with_a_number_read_by_a_helper(model):
    gain = 1.0

    def scaled(output):
        return output * gain

    def hook(module, args, output):
        nonlocal gain
        if module.self_attn.layer_idx:
            return scaled(output)
        gain = 1 + output.detach().std()

    for number in (0, 3):
        model.model.layers[number].register_forward_hook(hook)
    return model


def _with_a_value_for_the_backward_pass(model):
    kept, mlp = {}, model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, args, output: kept.update(mask=output > 0))
    mlp.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * kept["mask"],))
    return model


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize(
    "prepare",
    [
        _with_a_hook_that_waits,
        _with_a_value_on_a_module,
        _with_a_value_on_the_model,
        _with_one_function_in_both_roles,
        _with_one_hook_on_every_block,
        _with_a_number_from_block_to_block,
        _with_a_hook_that_logs_while_it_waits,
        _with_a_number_read_by_a_helper,
        _with_a_value_for_the_backward_pass,
    ],
)
@pytest.mark.sampled(every_axis=False)
def test_a_hook_that_uses_what_a_pipeline_cannot_carry_is_refused_by_name(pool, prepare, schedule):
    case = Case(prepare=prepare, train_data=models.samples([9] * 8))
    assert re.search("The hook .* on model.layers.* keeps", refusal(pool, case, f"pp=2,pp_schedule={schedule}"))


def _with_hooks_that_share_a_log_or_vectors(model):
    log, vectors = {}, dict.fromkeys(model.model.layers, VECTOR)
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda module, args, output: log.update({module: output.norm()}))
        block.self_attn.register_forward_pre_hook(lambda module, args: log.update({module: object()}))
        block.register_forward_hook(lambda module, args, output: output + vectors[module])
    return model


class _Monitor:
    def __init__(self):
        self.peaks, self.overflows = [], []

    def clamp(self, module, args, output):
        self.peaks.append(output.abs().max().item())
        logging.getLogger("monitor").debug("The peak is %f.", self.peaks[-1])
        return output.clamp(-3, 3)

    def check(self, module, gradients):
        logging.getLogger("monitor").debug("A gradient has come.")
        if not gradients[0].isfinite().all():
            self.overflows.append(len(self.peaks))


def _with_a_monitor(model):
    monitor = _Monitor()
    for block in model.model.layers:
        block.register_forward_hook(monitor.clamp)
        block.register_full_backward_pre_hook(monitor.check)
    return model


def _with_steering_that_counts(model):
    totals = {}

    def hook(module, args, output):
        if module not in totals:
            totals[module] = 0
        totals[module] = totals[module] + output.norm().item()
        return output + VECTOR

    for block in model.model.layers:
        block.register_forward_hook(hook)
    return model


@pytest.mark.parametrize(
    "prepare", [_with_hooks_that_share_a_log_or_vectors, _with_a_monitor, _with_steering_that_counts]
)
@pytest.mark.sweep
def test_hooks_on_several_stages_may_fill_one_log_and_read_one_table(pool, prepare):
    assert_parity(pool, Case(prepare=prepare, args={"eval_on_start": True}), "pp=2")
