"""Tensor, sequence, context, pipeline and data parallelism for the Hugging Face Trainer."""

from hf_parallel import init
from hf_parallel.context.zigzag import merge_sequence, split_sequence
from hf_parallel.pipeline.microbatch import Batch, NoChunk, gather, scatter
from hf_parallel.plans.registry import register_plan
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.tensor.dropout import DropoutForParallelInput, DropoutForReplicatedInput
from hf_parallel.tensor.styles import DataParallel, NonParallel
from hf_parallel.trainer.arguments import TrainingArguments
from hf_parallel.trainer.trainer import Seq2SeqTrainer, Trainer

__all__ = [
    "Batch",
    "DataParallel",
    "DropoutForParallelInput",
    "DropoutForReplicatedInput",
    "NoChunk",
    "NonParallel",
    "ParallelPlugin",
    "Seq2SeqTrainer",
    "Trainer",
    "TrainingArguments",
    "gather",
    "init",
    "merge_sequence",
    "register_plan",
    "scatter",
    "split_sequence",
]
