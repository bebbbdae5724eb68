"""sentence-transformers' trainer runs unedited, with in-batch negatives from the whole global batch."""

import datasets
import pytest
import torch

from tests.support import models
from tests.support.losses import AXES
from tests.support.parity import assert_close, data_ranks, installed, plugin_for, saved_weights

WORDS = ["apple", "bread and butter", "cloud", "a long day", "egg", "fig tree", "go", "hill top", "ink", "jam", "kite"]
PAIRS = {"anchor": WORDS, "positive": [f"about {word[::-1]}" for word in WORDS]}


def _saved_encoder(folder):
    models.tiny_model("bert").bert.save_pretrained(folder / "source")
    models.tiny_tokenizer().save_pretrained(folder / "source")
    return folder / "source"


def _train(layout, source, folder, gathers, resumes=None, cached=False, **options):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    plugin = layout and plugin_for(layout)
    ranks, accumulation = (data_ranks(plugin, 2), 2) if plugin else (1, 1)
    with installed(plugin):
        model = st.SentenceTransformer(str(source), device="cpu")
        args = st.SentenceTransformerTrainingArguments(
            str(folder),
            **{"per_device_train_batch_size": 8 // ranks // accumulation, "gradient_accumulation_steps": accumulation},
            **{"per_device_eval_batch_size": 4 // ranks, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.01},
            **{"max_grad_norm": 0, "logging_steps": 1, "use_cpu": True, "disable_tqdm": True, "report_to": []},
            **options,
        )
        args.dataloader_drop_last = False  # Its default under a launcher is not that of one process.
        data = datasets.Dataset.from_dict(PAIRS)
        if cached:
            loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3)
        else:
            loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=gathers)
        evaluator = EmbeddingSimilarityEvaluator(*PAIRS.values(), [len(word) / 16 for word in WORDS], batch_size=3)
        trainer = st.SentenceTransformerTrainer(model, args, data, data, loss, evaluator)
        trainer.train(resume_from_checkpoint=resumes)
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        trainer.save_model()
        metrics = trainer.evaluate()
        return [*logged, metrics["eval_loss"], metrics["eval_pearson_cosine"]]


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.sweep
def test_in_batch_negatives(pool, tmp_path, layout, gathers):
    source, alone, parallel = _saved_encoder(tmp_path), tmp_path / "alone", tmp_path / "parallel"
    (expected,) = pool.run(1, _train, None, source, alone, False)
    for losses in pool.run(2, _train, layout, source, parallel, gathers):
        assert_close(torch.tensor(losses), torch.tensor(expected), "losses")
    saved = saved_weights(parallel)
    for name, tensor in saved_weights(alone).items():
        if "pooler" not in name:  # It is made anew, and not used.
            assert_close(saved[name], tensor, name)


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2", "tp=2"])
@pytest.mark.sweep
def test_it_resumes_and_loads_the_best_model_in_its_own_way(pool, tmp_path, layout):
    source, alone, parallel = _saved_encoder(tmp_path), tmp_path / "alone", tmp_path / "parallel"
    options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "eval_loss", "greater_is_better": True}  # so that it is not the last
    (expected,) = pool.run(1, _train, None, source, alone, False, **options)
    for resumes in (None, str(parallel / "checkpoint-1")):
        for losses in pool.run(2, _train, layout, source, parallel, False, resumes, **options):
            assert_close(torch.tensor(losses), torch.tensor(expected), "losses")


@pytest.mark.parametrize("layout", ["dp_replicate=2", "pp=2", "tp=2"])
@pytest.mark.sweep
def test_a_loss_that_runs_the_model_again_in_its_backward_pass(pool, tmp_path, layout):
    source = _saved_encoder(tmp_path)
    (expected,) = pool.run(1, _train, None, source, tmp_path / "alone", False, cached=True)
    for losses in pool.run(2, _train, layout, source, tmp_path / "parallel", False, cached=True):
        assert_close(torch.tensor(losses), torch.tensor(expected), "losses")


@pytest.mark.sweep
def test_fsdp_refuses_such_a_loss_by_name(pool, tmp_path):
    source = _saved_encoder(tmp_path)
    assert "Cached losses" in pool.refusal(2, _train, "dp_shard=2", source, tmp_path / "out", False, cached=True)
