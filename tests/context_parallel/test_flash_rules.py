"""Under cp_size, a model that was loaded with another attention kernel attends as that kernel would."""

from functools import partial

import pytest
import torch
import transformers

from tests.support import gpu_kernels, models
from tests.support.gpu_kernels import HUB_FLASH, flash_attention, with_attention
from tests.support.packing import flash_case
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, refusal

sweep = partial(pytest.param, marks=pytest.mark.sweep)
ULYSSES = "cp=2,cp_method=ulysses"


def with_own_loss(case):
    """The batch then stays whole up to the first block."""
    plain = case.subclass

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    case.subclass = lambda base: type("OwnLoss", (plain(base),), {"compute_loss": compute_loss})
    return case


BATCH_FORMS = {
    "one row, a mask of ones, positions": {},
    "one row, boundaries alone": {"marks": ["boundaries"]},
    "one row, positions alone": {"marks": ["positions"]},
    "rows with positions, which flash does not read": {"marks": ["positions"], "flatten": False},
    "rows with boundaries": {"marks": ["positions", "boundaries"], "flatten": False},
    "padding, which overrules boundaries": {"marks": ["padding", "positions", "boundaries"], "flatten": False},
}


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["cp=2", ULYSSES])
@pytest.mark.parametrize("path", [lambda case: case, with_own_loss], ids=["collator", "first block"])
@pytest.mark.parametrize("form", BATCH_FORMS)
def test_documents_and_windows_are_those_of_flash_attention(pool, form, path, layout):
    assert_parity(pool, path(flash_case("qwen2", **BATCH_FORMS[form])), layout)


def test_padding_gets_zeros_as_from_flash_attention(pool):
    assert_parity(pool, flash_case(marks=["padding"], flatten=False, predict=True), "cp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("marks", [["mask", "positions"], ["boundaries"], ["padding"]], ids=" ".join)
# Transformers cannot run GPT-2 with flash attention in fp32, as it looks for an `nn.Linear`.
@pytest.mark.parametrize("family", [family for family in models.DECODERS if family != "gpt2"])
def test_every_decoder_hands_flash_attention_its_own_arguments(pool, family, marks):
    assert_parity(pool, flash_case(family, marks, batch=2, eval_batch=2, args={"max_steps": 1}), "cp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("marks", [["mask", "positions"], ["padding"]], ids=" ".join)
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_so_do_encoders(pool, family, marks):
    assert_parity(pool, flash_case(family, marks, batch=2, eval_batch=2, args={"max_steps": 1}), "cp=2")


@pytest.mark.parametrize(
    "layout", [sweep("cp=3,num_microbatches=2"), "cp=2,pp=2", sweep("cp=2,tp=2,sequence_parallel=true")]
)
@pytest.mark.sweep
def test_a_hub_kernel_has_the_same_rules_when_blocks_are_computed_again(pool, layout):
    options = {"name": HUB_FLASH, "args": {"activation_checkpointing": True}}
    assert_parity(pool, flash_case("mistral", ["boundaries"], flatten=False, **options), layout)


@pytest.mark.parametrize("layout", ["cp=2", sweep("pp=2")])
def test_flex_attention_follows_its_mask_even_where_the_model_has_no_sdpa(pool, layout):
    assert_parity(pool, flash_case("gemma2", ["padding"], flatten=False, name="flex_attention", predict=True), layout)


def _logits_outside_a_step(case, layout, folder):
    trainer = case.trainer(folder, plugin_for(layout) if layout else None)
    trainer.train()
    gpu_kernels.device.launches.clear()
    with flash_attention():
        logits = trainer.model(**case.collator(case.eval_data[:2])).logits.detach()
    return logits, trainer.model.config._attn_implementation, gpu_kernels.device.launches["flash"]


def test_outside_a_step_the_model_has_its_own_kernel_back(pool, tmp_path):
    case = flash_case()
    expected, *kernel = _logits_outside_a_step(case, None, tmp_path)
    for logits, *ours in pool.run(2, _logits_outside_a_step, case, "cp=2", tmp_path):
        assert ours == kernel == ["flash_attention_2", 4]
        assert_close(logits, expected, "logits")


def test_a_document_that_runs_on_into_the_next_row_is_refused(pool):
    case = flash_case()
    edges = torch.tensor([0, 20, 128], dtype=torch.int32)
    marks = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 108, "max_length_k": 108}
    case.collator = lambda rows: models.collate(rows) | marks
    assert "a row does not start a document" in refusal(pool, case, "cp=2")


def _with_own_attention(model, *, has_mask):
    name = f"doubled_{has_mask}"
    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register(
        name, lambda layer, query, *args, **kw: sdpa(layer, 2 * query, *args, **kw)
    )
    if has_mask:
        transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()["sdpa"])
    return with_attention(name)(model)


@pytest.mark.parametrize(
    ("has_mask", "cause"), [(True, "not plain attention"), (False, "no entry in AttentionMaskInterface")]
)
def test_an_attention_of_the_users_own_is_not_silently_replaced(pool, has_mask, cause):
    assert cause in refusal(pool, Case(prepare=partial(_with_own_attention, has_mask=has_mask)), "cp=2")
