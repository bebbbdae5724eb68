"""A user's model around one of Transformers, whose `forward` needs more of the batch than tokens and labels."""

import random
import tempfile

import datasets
import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.integrations.trainer.plugin_selection import Automatic
from hf_parallel.modeling.extra_columns import Columns
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.pipeline_parallel.assignment import StageAssigner
from hf_parallel.verify import preflight
from tests.support import models
from tests.support.parity import LENGTHS, Case, assert_parity, plugin_for, refusal


def _rows(lengths):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            **row,
            "features": torch.randn(23, generator=generator),  # as many as the first batch has tokens
            "place": length - 1,
            "segments": [at % 3 for at in range(length)],
            "scales": torch.rand(length, generator=generator).tolist(),
        }
        for row, length in zip(models.samples(lengths, "SequenceClassification"), lengths, strict=True)
    ]


DATA = _rows(LENGTHS)


class Required(nn.Module):
    """It needs integers and floats for each token before the blocks, and for each row after them."""

    def __init__(self, model):
        super().__init__()
        self.body, self.segment, self.head = model.model, nn.Embedding(3, 24), nn.Linear(24 + 23, 2)

    def forward(self, input_ids, attention_mask, segments, scales, place, features, labels=None):
        embedded = self.body.embed_tokens(input_ids) + self.segment(segments) * scales[..., None]
        hidden = self.body(inputs_embeds=embedded, attention_mask=attention_mask, use_cache=False).last_hidden_state
        logits = self.head(torch.cat([hidden[torch.arange(len(place)), place], features], 1))
        return {"logits": logits} if labels is None else {"loss": cross_entropy(logits, labels), "logits": logits}


class OnlyWithLabels(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.LlamaModel(config)
        self.head, self.regressor = nn.Linear(config.hidden_size, 2), nn.Linear(config.hidden_size, 23)
        self.post_init()

    def forward(self, input_ids, attention_mask, labels=None, features=None, scales=None, **kwargs):
        hidden = self.model(input_ids, attention_mask, use_cache=False).last_hidden_state
        logits = self.head(hidden[:, 2])
        if labels is None:
            return {"logits": logits}
        guesses = self.regressor((hidden * scales[..., None]).mean(1) * hidden.shape[1] / 20)
        return {"loss": cross_entropy(logits, labels) + mse_loss(guesses, features), "logits": logits}


def _case(prepare, **options):
    return Case(prepare=prepare, **{"train_data": DATA, "eval_data": DATA[:7], **options})


def _only_with_labels(model):
    return OnlyWithLabels(model.config)


CASES = {"required": _case(Required), "only with labels": _case(_only_with_labels)}


@pytest.mark.parametrize("layout", ["pp=2", "cp=2", "pp=2,cp=2"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled("name")
def test_extra_columns(pool, name, layout):
    assert_parity(pool, CASES[name], layout)


def _warning_of_the_preflight(case, layout):
    preflight._passed.clear()
    preflight._warned_of.clear()
    with tempfile.TemporaryDirectory() as folder:
        case.trainer(folder, plugin_for(layout))
    return bool(preflight._warned_of)


def test_a_tiny_model_gets_them_too(pool):
    assert pool.run(2, _warning_of_the_preflight, CASES["only with labels"], "cp=2") == [False, False]


def _train_with_auto(case):
    with tempfile.TemporaryDirectory() as folder:
        return case.trainer(folder, Automatic(), max_steps=1).train().training_loss


class Subclass(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        return super().forward(input_ids, attention_mask, labels=labels, **kwargs)


@pytest.mark.parametrize("case", [*CASES.values(), Case(prepare=lambda model: Subclass(model.config))])
@pytest.mark.sweep
def test_auto_plans_for_them(pool, case):
    first, second = pool.run(2, _train_with_auto, case)
    assert first == second > 0


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(DATA)

    def __iter__(self):
        return self.rows


class Drawing(torch.utils.data.Dataset):
    reads = 0

    def __init__(self):
        self.generator = numpy.random.default_rng(0)

    def __len__(self):
        return len(DATA)

    def __getitem__(self, at):
        type(self).reads += 1
        random.random(), numpy.random.rand(), torch.rand(1), self.generator.random()
        return DATA[at]


def _traces_of_a_look():
    def build(prepare, data, layout="pp=2"):
        with tempfile.TemporaryDirectory() as folder:
            _case(prepare, train_data=data).trainer(folder, plugin_for(layout), max_steps=1)
        return random.random(), numpy.random.rand(), float(torch.rand(1))

    drawing, stream, Drawing.reads = Drawing(), OneShot(), 0
    build(lambda model: model, drawing)
    build(Required, drawing, "dp_shard=2")
    assert Drawing.reads == 0
    assert build(Required, torch.utils.data.Subset(drawing, range(8))) == build(Required, stream)
    assert Drawing.reads == (4 if torch.distributed.get_rank() == 0 else 0)
    assert drawing.generator.random() == numpy.random.default_rng(0).random()
    assert len(list(stream)) == len(DATA)


def test_the_look_at_the_data_is_only_where_needed_and_leaves_no_trace(pool):
    pool.run(2, _traces_of_a_look)


def test_without_data_to_look_at_the_column_is_named(pool):
    case = _case(Required, train_data=OneShot(), eval_data=OneShot(), args={"max_steps": 1})
    assert "'segments'" in refusal(pool, case, "pp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("streams", [False, True])
def test_with_the_default_collator_and_columns_that_the_trainer_removes(pool, streams):
    rows = [{**row, "features": row["features"].tolist(), "text": ["a"]} for row in _rows([9] * 8)]
    data = datasets.Dataset.from_list(rows).rename_column("labels", "label")
    data = data.to_iterable_dataset() if streams else data
    args = {"remove_unused_columns": True, "max_steps": 1}
    assert_parity(pool, _case(Required, train_data=data, eval_data=data, collator=None, args=args), "pp=2")


def test_columns_are_resized_along_rows_and_tokens():
    values = {"pairs": torch.ones(3, 9, 9), "shifted": torch.ones(3, 8), "labels": torch.ones(3, 6), "names": [*"abc"]}
    resized = Columns(values | {"place": torch.tensor([8, 1, 2])}, 3, 9, 6).resized(2, 5, 4)
    assert [resized[name].shape for name in ("pairs", "shifted", "labels")] == [(2, 5, 5), (2, 4), (2, 4)]
    assert resized["names"] == ["a", "b"] and resized["place"].tolist() == [4, 1]


class ValueHead(nn.Module):
    def __init__(self, model, layers, asked=True):
        super().__init__()
        self.lm, self.value, self.layers, self.asked = model, nn.Linear(24, 1), layers, asked

    def forward(self, input_ids, attention_mask, labels=None):
        outputs = self.lm(input_ids, attention_mask=attention_mask, labels=labels, output_hidden_states=self.asked)
        values = self.value(sum(outputs.hidden_states[layer] for layer in self.layers))
        return {"loss": outputs.loss + values.square().mean(), "values": values}


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon"])
@pytest.mark.parametrize(("layers", "crossing"), [([-1], [2]), ([1, -1], [0, 2])])
def test_stages_pass_on_only_the_hidden_states_that_a_head_reads(family, layers, crossing):
    model = ValueHead(models.tiny_model(family), layers)
    assignment = StageAssigner(ModelStructure(model)).assign(ParallelConfig(pp_size=2), StepShape())
    assert not assignment.flow.obstacles
    assert assignment.flow.crossing(3) == [(place, 0) for place in crossing]
    assert assignment.users["value.weight"] == {4}
