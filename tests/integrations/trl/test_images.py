"""TRL's trainers on a vision-language model, with rows that have different numbers of images."""

from functools import partial

import datasets
import pytest
from PIL import Image

from tests.recipes.test_image_chat import tiny_processor
from tests.support import models
from tests.support.trl_runs import Run, assert_same


def _row(trainer, number):
    def turn(role, text):
        return [{"role": role, "content": text}]

    images = [
        Image.new("RGB", (9, 9), (40 * number + 30 * each, 9, 200 - 30 * number)) for each in range(1 + number % 2)
    ]
    better, worse = (turn("assistant", text[number:]) for text in ("xyzuvw", "qrstuv"))
    answers = {"KTO": {"completion": better, "label": number % 2 == 0}, "DPO": {"chosen": better, "rejected": worse}}
    return {"prompt": turn("user", "abcdefg"[: 2 + number]), "images": images, **answers.get(trainer, {})}


def _with_images(trainer, folder):
    processor = tiny_processor()
    text = models.OTHERS["llava"]["text_config"] | {"vocab_size": max(len(processor.tokenizer), 70)}
    config = {"text_config": text, "image_token_id": processor.tokenizer.convert_tokens_to_ids("<image>")}
    data = datasets.Dataset.from_list([_row(trainer, number) for number in range(4)])
    options = {"model": Run(trainer, family="llava", config=config).saved(folder / "llava"), "train_dataset": data}
    rewards = {"reward_funcs": lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids]}
    return options | {"processing_class": processor, "eval_dataset": data} | (rewards if trainer == "GRPO" else {})


RUNS = {
    name: Run(name, args, accumulation=1, options=partial(_with_images, name), evaluates=False)
    for name, args in {"GRPO": {"max_steps": 2}, "DPO": {"max_length": None}, "KTO": {"max_length": None}}.items()
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, layout) for name in RUNS for layout in ("pp=2", "cp=2", "tp=2")),
        ("GRPO", "dp_shard=2"),
        ("DPO", "dp_shard=2"),
    ],
)
@pytest.mark.sweep
def test_with_images(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, RUNS[name], layout)
