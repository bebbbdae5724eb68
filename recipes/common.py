"""What all recipes share: their flags, loading the model, and a run with its report."""

import logging
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import torch
import transformers
from accelerate.utils import gather_object
from transformers import AutoTokenizer, HfArgumentParser

import hf_parallel

log = logging.getLogger("hf_parallel")
_DETAILS = re.compile(
    "time$|per_second|std|num_tokens|completions/|clip_ratio/|logits/|logps/"
)  # left out of the report


@dataclass
class ModelArguments:
    model_name_or_path: str = field(default="HuggingFaceTB/SmolLM2-135M", metadata={"help": "A Hub name or a folder."})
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
    bf16: bool | None = field(
        default=None, metadata={"help": "By default, on if there is a GPU that has it.", "nargs": "?", "const": True}
    )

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


def layout(args: TrainingArguments) -> hf_parallel.ParallelPlugin | None:
    """Data parallelism if no layout was given. None for "auto", which the Trainer settles once it has the model."""
    spec = args.parallel_config or os.environ.get("HF_PARALLEL_CONFIG") or ""
    if spec.partition(",")[0].strip().lower() == "auto":
        args.parallel_config = spec if "log_throughput" in spec else f"{spec.rstrip(', ')},log_throughput=true"
        return None
    return replace(hf_parallel.ParallelPlugin.from_spec(spec or {}), log_throughput=True)


def load_model(auto_class: Any, source: ModelArguments, args: TrainingArguments, **options: Any) -> Any:
    plugin = layout(args) or hf_parallel.ParallelPlugin()
    transformers.set_seed(args.seed)  # for a new head
    return plugin.from_pretrained(auto_class, source.model_name_or_path, dtype=torch.float32, **options)


def load_tokenizer(source: ModelArguments, model: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_name or source.model_name_or_path)
    if len(tokenizer) > (size := model.config.get_text_config().vocab_size):
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {size}.")
    return tokenizer


def pad_after(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """Padding comes last and has no label, so causal attention needs no mask to ignore it."""
    tokens, labels = (
        torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row.get(name, row["input_ids"])) for row in rows], True, padding_value
        )
        for name, padding_value in (("input_ids", 0), ("labels", -100))
    )
    return {"input_ids": tokens, "labels": labels}


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run(trainer: hf_parallel.Trainer) -> None:
    args = trainer.args
    if trainer.pop_callback(transformers.ProgressCallback):
        trainer.add_callback(QuietEvaluation)
    before = trainer.evaluate()
    trainer.add_callback(counter := TokensAtStart())
    start = time.monotonic()
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    seconds, tokens = time.monotonic() - start, trainer.state.num_input_tokens_seen - counter.at_start
    after = trainer.evaluate()
    trainer.save_model()
    trainer.save_state()

    memory = gather_object([peak_memory(args.device)])
    for key in after:
        if key.startswith("eval_") and not _DETAILS.search(key):
            name = key.removeprefix("eval_").replace("_", " ")
            log.info("Held-out %s: %.4f before, %.4f after", name, before[key], after[key])
    log.info("Tokens per second: %.0f", tokens / seconds)
    log.info("Peak memory: %s", ", ".join(f"rank {rank} {size / 2**30:.2f} GiB" for rank, size in enumerate(memory)))
    log.info("Saved to %s", args.output_dir)
    trainer.end()


def main(
    build: Callable[..., hf_parallel.Trainer], flags: Sequence[type], defaults: Mapping[str, Any], steps: int
) -> None:
    """`build` takes one object for each class of `flags`, of which the training arguments come last.

    The run takes `steps` steps if neither steps nor epochs are given.
    """
    datasets.disable_progress_bars()
    transformers.utils.logging.disable_progress_bar()
    parser = HfArgumentParser(flags)
    parser.set_defaults(**defaults)
    try:
        *others, args = parser.parse_args_into_dataclasses()
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO if args.process_index == 0 else logging.ERROR)
        if args.num_train_epochs is None:
            args.num_train_epochs, args.max_steps = 1, args.max_steps if args.max_steps > 0 else steps
        run(build(*others, args))
    except (ValueError, OSError) as error:
        if os.environ.get("HF_PARALLEL_TRACEBACK") == "1":
            raise
        parser.exit(1, f"error: {error}\n")  # Like a bad flag, it is printed once for all ranks.
