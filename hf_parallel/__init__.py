"""Tensor, sequence, context, pipeline and data parallelism for the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_parallel import init as init
    from hf_parallel.context_parallel.zigzag import merge_sequence as merge_sequence
    from hf_parallel.context_parallel.zigzag import split_sequence as split_sequence
    from hf_parallel.integrations.trainer.arguments import TrainingArguments as TrainingArguments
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
_HOMES = {
    "Batch": "pipeline_parallel.microbatch",
    "DataParallel": "tensor_parallel.replicated",
    "DropoutForParallelInput": "tensor_parallel.dropout",
    "DropoutForReplicatedInput": "tensor_parallel.dropout",
    "NoChunk": "pipeline_parallel.microbatch",
    "NonParallel": "tensor_parallel.replicated",
    "ParallelPlugin": "plugin",
    "Seq2SeqTrainer": "integrations.trainer.trainer",
    "Trainer": "integrations.trainer.trainer",
    "TrainingArguments": "integrations.trainer.arguments",
    "gather": "pipeline_parallel.microbatch",
    "init": "init",
    "install": "integrations.trainer.install",
    "merge_sequence": "context_parallel.zigzag",
    "register_plan": "plans.registry",
    "scatter": "pipeline_parallel.microbatch",
    "split_sequence": "context_parallel.zigzag",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "plans":  # for `hf_parallel.plans.Attention`
        return import_module("hf_parallel.plans")
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_parallel' has no attribute {name!r}")
    home = import_module(f"hf_parallel.{_HOMES[name]}")
    return home if name == _HOMES[name] else getattr(home, name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
