"""A few steps of a tiny Llama or Mixtral: by the stock Trainer in one process, and by ours on each axis."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import transformers
from torch import Tensor

from hf_parallel.check.distances import Run, errors_of, in_bf16, in_fp32, stock_distances
from hf_parallel.check.placement import Placement
from hf_parallel.check.results import Findings, Measurement
from hf_parallel.context_parallel.collator import IGNORED_LABEL
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.distributed.shard_spec import Box, whole
from hf_parallel.integrations.prepare import prepared
from hf_parallel.integrations.trainer.trainer import Trainer
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.utils.rng import seeded
from hf_parallel.verify.ranks import exact_fp32, on_groups_of_its_own, world

# The first steps are on packed rows, whose micro-batches all have one shape, so that a block is compiled once.
# The last is on padded rows, which are regrouped into micro-batches of other shapes.
PACKED_STEPS, STEPS = 2, 3
_CPU = torch.device("cpu")
_VOCABULARY, _ACCUMULATION = 256, 2
_DOCUMENTS = ((15, 27, 22), (40, 24), (1, 63), (4, 3, 38, 19))
_LENGTHS = (64, 55, 30, 14, 63, 41)
_GPU_STRETCH = 5  # so that a row spans several of a kernel's blocks
_MOST_ROUNDING = 0.05  # Further from fp32 than this, the stock Trainer's bf16 is broken too, and is no yardstick.


def reference(precision: str, *, moe: bool) -> str:
    """The name of a run in one process."""
    return f"moe_{precision}" if moe else precision


def stock_in_fp32(placement: Placement, folder: Path, *, moe: bool) -> Findings:
    """In one process. A GPU is held against the CPU, as it is to be the reference."""
    exact = _train_stock(placement, placement.device, bf16=False, moe=moe)
    torch.save(exact, folder / reference("fp32", moe=moe))
    if not placement.gpus:
        return Findings(note="the reference")
    on_cpu = _train_stock(placement, _CPU, bf16=False, moe=moe)
    return Findings(in_fp32([errors_of(exact, on_cpu)], on_cpu), "the reference, against the CPU")


def stock_in_bf16(placement: Placement, folder: Path, *, moe: bool) -> Findings:
    if not placement.has_bf16:
        return Findings(note="This GPU has no bf16.", is_skipped=True)
    stock = _train_stock(placement, placement.device, bf16=True, moe=moe)
    torch.save(stock, folder / reference("bf16", moe=moe))
    loss, gradients = stock_distances(stock, _load(folder / reference("fp32", moe=moe)))
    measurements = [Measurement("loss", loss, _MOST_ROUNDING), Measurement("gradients", gradients, _MOST_ROUNDING)]
    return Findings(measurements, "Ours may be twice as far from fp32.")


def train(
    placement: Placement, folder: Path, spec: str, *, bf16: bool, steps: int, backend: str | None = None
) -> Findings:
    """On all ranks. `backend` is that of `torch.compile`. Only the first rank is sure to be where `folder` is."""
    plugin = ParallelPlugin.from_spec(spec)
    dims, moe = ParallelDims.of(plugin, placement.size), plugin.ep_size > 1

    def by_stock(precision: str) -> Run:
        path = folder / reference(precision, moe=moe)
        return world().broadcast_object(_load(path).first(steps) if world().rank == 0 else None)

    exact = by_stock("fp32")
    torch._dynamo.reset()
    (counts := torch._dynamo.utils.counters["stats"]).clear()
    options = {"max_steps": steps, "bf16": bf16, "torch_compile": bool(backend), "torch_compile_backend": backend}
    with on_groups_of_its_own(placement.device):
        run = _train(Trainer, placement, placement.device, dims.size("dp"), options, moe=moe, parallel_plugin=plugin)
    if backend and not counts["unique_graphs"]:
        raise RuntimeError("torch_compile was set, but nothing was compiled.")
    everyone = world().all_gather_object(errors_of(run, exact))
    measurements = in_bf16(everyone, exact, by_stock("bf16")) if bf16 else in_fp32(everyone, exact)
    graphs = max(world().all_gather_object(counts["unique_graphs"]))
    return Findings(measurements, f"{dims}, {graphs} graph{'s' * (graphs > 1)} by {backend}" if backend else str(dims))


def _load(path: Path) -> Run:
    return torch.load(path, weights_only=False)


def _train_stock(placement: Placement, device: torch.device, *, bf16: bool, moe: bool) -> Run:
    row_losses: list[float] = []

    class Stock(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, **kwargs: Any) -> Tensor:
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            for logits, labels in zip(outputs.logits.detach().float(), inputs["labels"], strict=True):
                row_losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], labels[1:])))
            return loss

    return replace(_train(Stock, placement, device, 1, {"bf16": bf16}, moe=moe), row_losses=row_losses)


def _train(
    kind: Any,
    placement: Placement,
    device: torch.device,
    data_ranks: int,
    options: dict[str, Any],
    *,
    moe: bool,
    **given: Any,
) -> Run:
    with seeded(0, _CPU):
        model = _model(placement.degree, moe=moe)
        rows = _rows(4 * max(placement.size, 2), _GPU_STRETCH if placement.gpus else 1)
    run = Run()

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            run.gradients |= {(state.global_step, *at): values.to(_CPU, copy=True) for at, values in _held(model)}

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                run.losses.append(logs["loss"])
                run.norms.append(logs["grad_norm"])

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(rows) // (STEPS * _ACCUMULATION * data_ranks),
            gradient_accumulation_steps=_ACCUMULATION,
            **{"num_train_epochs": 1, "train_sampling_strategy": "sequential", "remove_unused_columns": False},
            # Adam would turn the rounding of a gradient near zero into a whole step, and clipping would hide a factor.
            **{"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0},
            **{"logging_steps": 1, "logging_nan_inf_filter": False, "save_strategy": "no", "report_to": []},
            **{"use_cpu": device.type == "cpu", "disable_tqdm": True, **options},
        )
        args._n_gpu = min(args._n_gpu, 1)  # One process would spread over all GPUs.
        trainer = kind(model=model, args=args, train_dataset=rows, callbacks=[Recorder()], **given)
        if parallel := prepared(model):
            parallel.accumulator.least_bytes = 0  # as for a large model
        trainer.remove_callback(transformers.PrinterCallback)
        with exact_fp32():  # only now, as the arguments and Accelerate turn TF32 on for torch_compile
            trainer.train()
    return run


def _model(degree: int, *, moe: bool) -> Any:
    """With GQA and tied embeddings, and weights large enough that attention is far from uniform."""
    settings: dict[str, Any] = {
        **{"vocab_size": _VOCABULARY, "hidden_size": 32 * degree, "intermediate_size": 64 * degree, "head_dim": 32},
        **{"num_hidden_layers": 2 * degree, "num_attention_heads": 2 * degree, "num_key_value_heads": degree},
        **{"tie_word_embeddings": True, "initializer_range": 0.1, "use_cache": False},
    }
    if not moe:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    # Tokens go to all experts, as rounding would change a choice. The first rank has two, so the parcels are uneven.
    experts = dict.fromkeys(["num_local_experts", "num_experts_per_tok"], degree + 1)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings | experts | {"num_hidden_layers": 2}))


def _rows(count: int, stretch: int) -> list[dict[str, Tensor]]:
    """`count` for each step."""
    rows, length = [], stretch * max(_LENGTHS)
    for row, tokens in enumerate(torch.randint(3, _VOCABULARY, (STEPS * count, length))):
        if row < PACKED_STEPS * count:
            positions = torch.cat([torch.arange(stretch * size) for size in _DOCUMENTS[row % len(_DOCUMENTS)]])
            inputs, is_target = {"position_ids": positions}, positions > 0
        else:
            is_target = torch.arange(length) < stretch * _LENGTHS[row % len(_LENGTHS)]
            inputs = {"attention_mask": is_target.long()}
        rows.append({"input_ids": tokens, "labels": tokens.where(is_target, IGNORED_LABEL), **inputs})
    return rows


def _held(model: Any) -> Iterable[tuple[tuple[str, Box], Tensor]]:
    """The blocks of the gradients that this rank has."""
    if (parallel := prepared(model)) is None:
        return [((name, whole(p.shape)), p.grad) for name, p in model.named_parameters()]
    gradients = {name: p.grad for name, p in parallel.weights.parameters().items() if p.grad is not None}
    blocks = parallel.weights.blocks
    return [((name, block.box), block.values) for name, grad in gradients.items() for block in blocks(name, grad)]
