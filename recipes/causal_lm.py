"""What the recipes for causal language models share: their flags, building the Trainer, and the report."""

import logging
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import datasets
import torch
import transformers
from accelerate.utils import gather_object
from text_data import DataArguments, load_texts
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, HfArgumentParser

import hf_parallel


@dataclass
class ModelArguments:
    model_name_or_path: str = field(default="HuggingFaceTB/SmolLM2-135M", metadata={"help": "A Hub name or a folder."})
    config_name: str | None = field(
        default=None, metadata={"help": "Pretrain from this config, a Hub name, folder or JSON file, with new weights."}
    )
    tokenizer_name: str | None = field(default=None, metadata={"help": "By default, that of model_name_or_path."})


@dataclass
class TrainingArguments(hf_parallel.TrainingArguments):
    """All the usual flags, with defaults for a short run."""

    output_dir: str = "outputs/llama"
    per_device_train_batch_size: int = 4
    per_device_eval_batch_size: int = 8
    learning_rate: float = 1e-4
    num_train_epochs: float | None = field(default=None, metadata={"help": "Without this or max_steps: a few steps."})
    logging_steps: float = 1
    save_strategy: str = "no"
    include_num_input_tokens_seen: str = "all"
    bf16: bool | None = field(default=None, metadata={"help": "By default, on if there is a GPU that has it."})

    def __post_init__(self) -> None:
        if self.bf16 is None:
            self.bf16 = not (self.fp16 or self.use_cpu) and torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        super().__post_init__()


class QuietEvaluation(transformers.ProgressCallback):
    """One progress bar, that of training."""

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        pass


class TokensAtStart(transformers.TrainerCallback):
    """More than none if the run was resumed."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.at_start = state.num_input_tokens_seen


@dataclass(frozen=True)
class Recipe:
    """`blocks` makes samples of a given length from the tokens of several texts."""

    blocks: Callable[[list[list[int]], int], dict[str, list[list[int]]]]
    collate: Callable[[list[dict[str, list[int]]]], dict[str, torch.Tensor]]
    defaults: dict[str, Any] = field(default_factory=dict)  # of flags
    steps: int = 10  # if neither steps nor epochs are given


def in_blocks(texts: datasets.Dataset, tokenizer: Any, length: int, recipe: Recipe) -> datasets.Dataset:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def blocks(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return recipe.blocks([ids + end for ids in tokenizer(rows["text"], verbose=False)["input_ids"]], length)

    return texts.map(blocks, batched=True, remove_columns=texts.column_names)


def load_data(
    data: DataArguments, tokenizer: Any, seed: int, recipe: Recipe
) -> tuple[datasets.Dataset, datasets.Dataset]:
    training, held_out = (
        None if t is None else in_blocks(t, tokenizer, data.block_size, recipe) for t in load_texts(data)
    )
    if training is None or len(training) < (2 if held_out is None else 1):
        raise ValueError(f"The text is too short for blocks of {data.block_size} tokens. Lower --block_size.")
    if held_out is None:
        size = max(1, min(data.max_eval_samples, len(training) // 10))
        training, held_out = training.train_test_split(test_size=size, seed=seed).values()
    return training, held_out.select(range(min(len(held_out), data.max_eval_samples)))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def build_trainer(
    source: ModelArguments, data: DataArguments, args: TrainingArguments, recipe: Recipe
) -> hf_parallel.Trainer:
    spec = args.parallel_config or os.environ.get("HF_PARALLEL_CONFIG")
    plugin = hf_parallel.ParallelPlugin.from_spec(spec) if spec else hf_parallel.ParallelPlugin()
    if source.config_name:
        config = AutoConfig.from_pretrained(source.config_name)
        model = plugin.from_config(AutoModelForCausalLM, config, seed=args.seed, dtype=torch.float32)
    else:
        model = plugin.from_pretrained(AutoModelForCausalLM, source.model_name_or_path, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_name or source.model_name_or_path)
    if len(tokenizer) > model.config.vocab_size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {model.config.vocab_size}.")
    training, held_out = load_data(data, tokenizer, args.seed, recipe)
    trainer = hf_parallel.Trainer(
        model=model,
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        data_collator=recipe.collate,
        processing_class=tokenizer,
        parallel_plugin=plugin,
    )
    if trainer.pop_callback(transformers.ProgressCallback):
        trainer.add_callback(QuietEvaluation)
    return trainer


def run(source: ModelArguments, data: DataArguments, args: TrainingArguments, recipe: Recipe) -> None:
    log = logging.getLogger("hf_parallel")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO if args.process_index == 0 else logging.ERROR)
    if args.num_train_epochs is None:
        args.num_train_epochs, args.max_steps = 1, args.max_steps if args.max_steps > 0 else recipe.steps
    trainer = build_trainer(source, data, args, recipe)

    before = trainer.evaluate()["eval_loss"]
    trainer.add_callback(counter := TokensAtStart())
    start = time.monotonic()
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    seconds, tokens = time.monotonic() - start, trainer.state.num_input_tokens_seen - counter.at_start
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.save_state()

    memory = gather_object([peak_memory(args.device)])
    log.info("Held-out loss: %.4f before, %.4f after", before, after)
    log.info("Tokens per second: %.0f", tokens / seconds)
    log.info("Peak memory: %s", ", ".join(f"rank {rank} {size / 2**30:.2f} GiB" for rank, size in enumerate(memory)))
    log.info("Saved to %s", args.output_dir)
    trainer.end()


def main(recipe: Recipe) -> None:
    datasets.disable_progress_bars()
    transformers.utils.logging.disable_progress_bar()
    parser = HfArgumentParser((ModelArguments, DataArguments, TrainingArguments))
    parser.set_defaults(**recipe.defaults)
    try:
        source, data, args = parser.parse_args_into_dataclasses()
        run(source, data, args, recipe)
    except (ValueError, OSError) as error:
        # All ranks refuse alike. The launcher ends them when the first exits, so the others leave the word to it.
        time.sleep(0 if os.environ.get("LOCAL_RANK", "0") == "0" else 5)
        sys.exit(f"error: {error}")
