"""Running one of TRL's trainers on ranks and in one process, and comparing all that it logs and saves."""

import random
import string
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import datasets
import peft
import torch.distributed as dist
import transformers
import trl

from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.quantization.apply import keep_from_repacking
from tests.support import models
from tests.support.parity import assert_close, installed, plugin_for, ranks_for, saved_weights
from tests.support.quantized import quantization

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
ONLINE = ("GRPO", "RLOO", "Distillation")
_COLUMNS = {"DPO": ("prompt", "chosen", "rejected"), "KTO": ("prompt", "completion", "label")}
_CLOCKS = ("step_time", "runtime", "per_second", "total_flos", "preparation_time")


def texts(*columns, rows):
    draw = random.Random(rows)

    def entry(column):
        return (
            draw.random() < 0.6
            if column == "label"
            else "".join(draw.choices(string.ascii_letters, k=draw.randint(2, 11)))
        )

    return datasets.Dataset.from_list([{column: entry(column) for column in columns} for _ in range(rows)])


def capitals(completions, log_metric, **_):
    return [sum(map(str.isupper, text)) + 0.1 * len(text) for text in completions]


def in_four_bits(folder):
    return {"quantization_config": quantization("nf4-double")}


def without_sampling(trainer_class):
    """Data ranks sample from streams of their own. So completions are greedy, and then changed by their place."""

    class Greedy(trainer_class):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            self.generation_config.do_sample = False
            result = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            completions = result[0] if isinstance(result, tuple) else result
            for place, ids in enumerate(completions, self.accelerator.process_index * len(prompt_ids)):
                ids[:] = [4 + 11 * place % 60, *ids[: 1 + place * 3 % 5]]
            return result

    return Greedy


@dataclass(eq=False)
class Run:
    """Batches are those of all data ranks together. By default the last ones of each dataset are short."""

    trainer: str
    args: dict = field(default_factory=dict)
    family: str = "llama"
    config: dict = field(default_factory=dict)
    lora: dict | None = None
    batch: int = 4
    accumulation: int = 2
    rows: int | None = None
    samples: bool = False  # as TRL does, and not `without_sampling`
    subclass: Callable = lambda trainer_class: trainer_class
    options: Callable = lambda folder: {}
    evaluates: bool = True

    def build(self, folder, layout, **changes):
        ranks = ParallelDims.of(plugin_for(layout), dist.get_world_size()).size("dp") if layout else 1
        folder = Path(folder)
        options = {"model": self.saved(folder / "policy"), "processing_class": models.tiny_tokenizer()}
        columns, is_online = _COLUMNS.get(self.trainer, ("prompt",)), self.trainer in ONLINE
        options |= {
            "train_dataset": texts(
                *columns, rows=self.rows or (16 if self.trainer == "Distillation" else 4 if is_online else 13)
            )
        }
        options |= {"eval_dataset": texts(*columns, rows=5)}
        args = {"per_device_train_batch_size": self.batch // ranks, "per_device_eval_batch_size": 4 // ranks}
        args |= {"gradient_accumulation_steps": self.accumulation, "optim": "sgd", "learning_rate": 0.1}
        args |= {"max_grad_norm": 0, "num_train_epochs": 1, "logging_steps": 1, "logging_nan_inf_filter": False}
        args |= {"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
        args |= {"max_completion_length": 6} if is_online else {}
        if self.trainer == "Distillation":
            options["teacher_model"] = self.saved(folder / "teacher", hidden_size=48, num_hidden_layers=2)
        elif is_online:
            args |= {"num_generations": 4, "num_generations_eval": 2, "beta": 0.1}
            options["reward_funcs"] = [capitals]
        if self.lora is not None:
            lora = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
            options["peft_config"] = peft.LoraConfig(**lora | self.lora)
        kind = self.subclass(getattr(trl, f"{self.trainer}Trainer"))
        trainer = (without_sampling(kind) if is_online and not self.samples else kind)(
            args=getattr(trl, f"{self.trainer}Config")(str(folder / "out"), **args | self.args | changes),
            **options | self.options(folder) | ({"parallel_plugin": plugin_for(layout)} if layout else {}),
        )
        if not layout:  # Else an evaluation on some CPUs would round the reference's scales.
            keep_from_repacking(trainer.model)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def saved(self, folder, head=None, **changes):
        models.tiny_model(self.family, head, **self.config | changes).save_pretrained(folder)
        if dist.is_initialized():
            dist.barrier()
        return str(folder)

    def results(self, folder, layout, resume=None, **changes):
        with installed():
            trainer = self.build(folder, layout, **changes)
            trainer.train(resume_from_checkpoint=resume)
            if self.evaluates:
                trainer.evaluate()
            trainer.save_model()
        logs = [
            {name: x for name, x in entry.items() if not name.endswith(_CLOCKS)} for entry in trainer.state.log_history
        ]
        return logs, list(getattr(trainer, "_logs", {}).get("completion", ()))


@cache
def reference(run):
    with tempfile.TemporaryDirectory() as folder:
        return *run.results(folder, None), saved_weights(Path(folder, "out"))


def assert_same(pool, folder, run, layout, **changes):
    logs, completions, weights = reference(run)
    assert any(entry.get("grad_norm") for entry in logs)
    for their_logs, their_completions in pool.run(ranks_for(layout), run.results, str(folder), layout, **changes):
        assert their_completions == completions
        for theirs, expected in zip(their_logs, logs, strict=True):
            assert theirs.keys() == expected.keys()
            for name, value in expected.items():
                if value is None:  # of a teacher that had no rows
                    assert theirs[name] is None
                    continue
                # Advantages and margins add up to nearly nothing, from terms of about 1.
                assert_close(theirs[name], value, f"{name} at step {expected['step']}", max(abs(value), 0.1))
    saved = saved_weights(folder / "out")
    assert saved.keys() == weights.keys()
    for name, tensor in saved.items():
        assert_close(tensor, weights[name], f"saved {name}")
