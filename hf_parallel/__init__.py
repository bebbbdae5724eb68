"""Tensor, sequence, context, pipeline and data parallelism for the Hugging Face Trainer."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_parallel import init as init
    from hf_parallel.context_parallel.zigzag import merge_sequence as merge_sequence
    from hf_parallel.context_parallel.zigzag import split_sequence as split_sequence
    from hf_parallel.integrations.trainer.arguments import TrainingArguments as TrainingArguments
    from hf_parallel.integrations.trainer.full_params import summon_full_params as summon_full_params
    from hf_parallel.integrations.trainer.install import install as install
    from hf_parallel.integrations.trainer.trainer import Seq2SeqTrainer as Seq2SeqTrainer
    from hf_parallel.integrations.trainer.trainer import Trainer as Trainer
    from hf_parallel.pipeline_parallel.microbatch import Batch as Batch
    from hf_parallel.pipeline_parallel.microbatch import NoChunk as NoChunk
    from hf_parallel.pipeline_parallel.microbatch import gather as gather
    from hf_parallel.pipeline_parallel.microbatch import scatter as scatter
    from hf_parallel.plans.registry import register_plan as register_plan
    from hf_parallel.plugin import ParallelPlugin as ParallelPlugin
    from hf_parallel.tensor_parallel.dropout import DropoutForParallelInput as DropoutForParallelInput
    from hf_parallel.tensor_parallel.dropout import DropoutForReplicatedInput as DropoutForReplicatedInput
    from hf_parallel.tensor_parallel.replicated import DataParallel as DataParallel
    from hf_parallel.tensor_parallel.replicated import NonParallel as NonParallel

# Each name is imported when it is first used, so that `hf-parallel --help` does not wait for torch.
_EXPORTS = {
    "context_parallel.zigzag": ("merge_sequence", "split_sequence"),
    "integrations.trainer.arguments": ("TrainingArguments",),
    "integrations.trainer.full_params": ("summon_full_params",),
    "integrations.trainer.install": ("install",),
    "integrations.trainer.trainer": ("Seq2SeqTrainer", "Trainer"),
    "pipeline_parallel.microbatch": ("Batch", "NoChunk", "gather", "scatter"),
    "plans.registry": ("register_plan",),
    "plugin": ("ParallelPlugin",),
    "tensor_parallel.dropout": ("DropoutForParallelInput", "DropoutForReplicatedInput"),
    "tensor_parallel.replicated": ("DataParallel", "NonParallel"),
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}
__all__ = ["init", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("init", "plans"):
        return import_module(f"hf_parallel.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_parallel' has no attribute {name!r}")
    if os.environ.get("WORLD_SIZE", "1") != "1":  # A flag or a spec may be refused before any of our objects exists.
        import_module("hf_parallel.distributed.failures").install()
    return getattr(import_module(f"hf_parallel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
