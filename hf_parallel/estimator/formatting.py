"""Layouts, sizes and shortages, in words."""

from dataclasses import fields

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.estimator.search import Ranking


def options_of(config: ParallelConfig) -> dict[str, object]:
    """Those that say something, as a layout file has them."""
    given = {field.name: getattr(config, field.name) for field in fields(ParallelConfig)}
    options = {name: value for name, value in given.items() if value != getattr(ParallelConfig, name)}
    if options.get("dp_replicate_size") == 1 and len(options) > 1:
        del options["dp_replicate_size"]
    return options


def spec_of(config: ParallelConfig) -> str:
    return ",".join(f"{name.removesuffix('_size')}={str(value).lower()}" for name, value in options_of(config).items())


def size_of(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def shortage(ranking: Ranking) -> str:
    """Why nothing fits, and what would help."""
    if not ranking.too_large:
        reasons = dict.fromkeys(reason for _, reason in ranking.refused)
        return f"No layout is valid. {' '.join(list(reasons)[:3])}"
    nearest = ranking.too_large[0]
    memory, setting = nearest.fullest, nearest.setting
    usable = setting.cluster.usable
    parts = ", ".join(f"{name} {size_of(size)}" for name, size in memory._asdict().items() if name != "peak")
    can_offload = setting.job.recomputes and not (setting.job.offloads or setting.cluster.device.is_cpu)
    remedies = {
        "more devices": True,
        "LoRA": memory.optimizer > memory.weights,
        "an 8-bit optimizer": setting.job.optimizer == "adamw" and memory.optimizer * 2 / 3 > memory.peak - usable,
        "frozen weights in 4 bits": memory.gradients < memory.weights / 2 and (setting.job.quantized_bits or 16) >= 8,
        "weights in bf16": setting.narrowing < 1,
        "activation checkpointing": not setting.job.recomputes and sum(memory[:3]) < usable,
        "offloading the checkpoints": can_offload and memory.peak - memory.activations < usable,
        "a smaller per-device batch": setting.batching.per_device > setting.chunks and sum(memory[:3]) < usable,
        "shorter sequences": memory.peak - memory.activations < usable,
    }
    return (
        f"No layout fits: memory is short by {size_of(memory.peak - usable)} on each device. The smallest, "
        f"{spec_of(nearest.config)}, needs {size_of(memory.peak)} ({parts}), and {size_of(usable)} of "
        f"{size_of(setting.cluster.device.memory)} are usable. "
        f"What would help: {', '.join(remedy for remedy, helps in remedies.items() if helps)}."
    )
