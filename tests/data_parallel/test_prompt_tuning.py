"""PEFT's learnt prompts under FSDP: training, generating, saving and resuming."""

import peft
import pytest
import torch

from tests.support.parity import Case, assert_close, assert_parity, plugin_for, saved_weights

COMMON = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
CONFIGS = {
    "prompt": lambda: peft.PromptTuningConfig(**COMMON),
    "MLP": lambda: peft.PromptEncoderConfig(**COMMON, encoder_hidden_size=5),
    "LSTM": lambda: peft.PromptEncoderConfig(**COMMON, encoder_hidden_size=5, encoder_reparameterization_type="LSTM"),
    "prefix": lambda: peft.PrefixTuningConfig(**COMMON),
}


def _case(kind):
    return Case(prepare=lambda model: peft.get_peft_model(model, CONFIGS[kind]()), config={"num_key_value_heads": 6})


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.sampled
def test_it_trains_and_saves(pool, kind):
    assert_parity(pool, _case(kind), "dp_shard=2")


@pytest.mark.sweep
def test_with_tensor_parallelism_too(pool):
    assert_parity(pool, _case("MLP"), "tp=2,dp_shard=2")


def _run(kind, layout, folder, checkpoint=None):
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}
    trainer, prompt = _case(kind).trainer(folder, layout and plugin_for(layout), **options), torch.tensor([[5, 6, 7]])
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    with torch.no_grad():
        return trainer.model(prompt).logits, trainer.model.generate(input_ids=prompt, max_new_tokens=2, do_sample=False)


@pytest.mark.parametrize("kind", ["prompt", "MLP"])
@pytest.mark.sweep
def test_it_resumes_and_generates(pool, tmp_path, kind):
    expected = _run(kind, None, tmp_path / "alone")
    pool.run(2, _run, kind, "dp_shard=2", tmp_path / "first")
    for outputs in pool.run(2, _run, kind, "dp_shard=2", tmp_path, str(tmp_path / "first" / "checkpoint-1")):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted, "outputs")
    assert_close(*(saved_weights(path)["prompt_embeddings"] for path in (tmp_path, tmp_path / "alone")), "prompt")
