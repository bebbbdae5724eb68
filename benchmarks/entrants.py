"""One entrant's training run, as one of its ranks sees it."""

import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import transformers
from contests import Entrant, Settings
from ranks import resident_bytes
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hf_parallel

LEARNING_RATE, MAX_NORM, IGNORED = 5e-5, 1.0, -100
Sample = dict[str, Tensor]


class Clock(transformers.TrainerCallback):
    """A step runs from the end of the one before, so loading data and logging count."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()
        self.ends.append(time.perf_counter())


class _InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        sampler.shuffle = False  # `batch_rebalance` then deals out the same global batches as the others train on.
        return sampler


def train(entrant: Entrant, settings: Settings, model: str, onednn: bool = True) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    torch.backends.mkldnn.enabled = onednn or not entrant.is_ours  # type: ignore[assignment]
    clock, data = Clock(), _samples(entrant, settings, AutoConfig.from_pretrained(model).vocab_size)
    run = _in_a_plain_loop if entrant.kind == "stock TP" else _in_the_trainer
    losses, norms = run(entrant, settings, model, data, clock)
    ends = clock.ends[settings.warm_up - 1 :]
    return {
        "seconds": [after - before for before, after in pairwise(ends)],
        "peak_bytes": torch.cuda.max_memory_allocated() if settings.on_gpus else resident_bytes("VmHWM"),
        "losses": losses,
        "first_norm": norms[0],
    }


def collate(samples: list[Sample]) -> Sample:
    padding = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
    return {name: pad_sequence([sample[name] for sample in samples], True, padding[name]) for name in samples[0]}


def arguments(folder: str, **options: Any) -> transformers.TrainingArguments:
    """Stock defaults, such as fused AdamW, in fp32 on a CPU and in bf16 mixed precision on a GPU."""
    return transformers.TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=MAX_NORM,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **{"train_sampling_strategy": "sequential", **options},
    )


def _samples(entrant: Entrant, settings: Settings, vocabulary: int) -> list[Sample]:
    generator, samples = torch.Generator().manual_seed(0), []
    for length, prompt in (row for batch in entrant.work.batches(settings) for row in batch):
        tokens = torch.randint(vocabulary, (length,), generator=generator)
        mask = {"attention_mask": torch.ones_like(tokens)} if entrant.work.is_chat else {}
        samples.append({"input_ids": tokens, "labels": tokens.where(torch.arange(length) >= prompt, IGNORED), **mask})
    if entrant.option == "group_by_length":
        # The stock sampler sorts 50 batches at a time, but only in a data set of 200. This is the order it gives there.
        start = entrant.work.rows * settings.warm_up
        samples[start:] = sorted(samples[start:], key=lambda sample: -len(sample["input_ids"]))
    return samples


def _in_the_trainer(
    entrant: Entrant, settings: Settings, name: str, data: list[Sample], clock: Clock
) -> tuple[list[float], list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        build = _our_trainer if entrant.is_ours else _stock_trainer
        trainer = build(entrant, settings, name, folder, train_dataset=data, data_collator=collate, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [step["loss"] for step in steps], [step["grad_norm"] for step in steps]


def _our_trainer(entrant: Entrant, settings: Settings, name: str, folder: str, **options: Any) -> Any:
    plugin = hf_parallel.ParallelPlugin.from_spec(entrant.layout)
    data_ranks = settings.ranks // (plugin.tp_size * plugin.cp_size * plugin.pp_size)
    args = arguments(folder, per_device_train_batch_size=entrant.work.rows // data_ranks)
    model = plugin.from_pretrained(AutoModelForCausalLM, name, dtype=torch.float32)
    return hf_parallel.Trainer(model, args, parallel_plugin=plugin, **options)


def _stock_trainer(entrant: Entrant, settings: Settings, name: str, folder: str, **options: Any) -> Any:
    data_ranks = 1 if entrant.kind == "one process" else settings.ranks
    args = arguments(
        folder,
        per_device_train_batch_size=entrant.at_a_time,
        gradient_accumulation_steps=entrant.work.rows // (data_ranks * entrant.at_a_time),
        train_sampling_strategy="batch_rebalance" if entrant.option == "batch_rebalance" else "sequential",
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": entrant.option == "sync_each_batch"}},
        ddp_find_unused_parameters=False,
    )
    args._n_gpu = min(args.n_gpu, 1)  # One process would else spread over all GPUs, with nn.DataParallel.
    # Accelerate ignores `fsdp=` on a CPU and runs DDP, so FSDP2 comes from Transformers' own loading.
    model = _load(name, fsdp_size=data_ranks) if entrant.kind == "FSDP2" else _load(name)
    trainer = _InOrder(model, args, **options)
    if entrant.kind == "DDP":
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    return trainer


def _load(name: str, **degrees: int) -> Any:
    config = DistributedConfig(**degrees) if degrees else None
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, distributed_config=config)
    if degrees and not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise RuntimeError(f"Transformers did not shard {name} for {degrees}.")
    return model


def _in_a_plain_loop(
    entrant: Entrant, settings: Settings, name: str, data: list[Sample], clock: Clock
) -> tuple[list[float], list[float]]:
    """Transformers' tensor parallelism, with the Trainer's optimizer and clipping."""
    model, losses, norms = _load(name, tp_size=settings.ranks).train(), [], []
    # Fused AdamW and the norm take DTensors or plain tensors, but not both at once.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == sharded] for sharded in (True, False)]
    groups = [group for group in groups if group]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], LEARNING_RATE, weight_decay=0, fused=True)
    for start in range(0, len(data), entrant.work.rows):
        samples, loss = data[start : start + entrant.work.rows], torch.zeros((), device=model.device)
        for first in range(0, len(samples), entrant.at_a_time):
            batch = {key: t.to(model.device) for key, t in collate(samples[first : first + entrant.at_a_time]).items()}
            with torch.autocast(settings.device, torch.bfloat16, enabled=settings.on_gpus):
                term = model(**batch, use_cache=False).loss * entrant.at_a_time / len(samples)
            term.backward()
            loss += term.detach()
        norms.append(float(_clip(groups)))
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()
        losses.append(float(loss))
    return losses, norms


def _clip(groups: list[list[Any]]) -> Tensor:
    gradients = [[p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in group] for group in groups]
    squares = [
        torch.stack(torch._foreach_norm(local)).square()
        / torch.tensor([1 if _is_split(p) else dist.get_world_size() for p in group], device=local[0].device)
        for group, local in zip(groups, gradients, strict=True)
    ]
    total = torch.cat(squares).sum()
    dist.all_reduce(total)
    for local in gradients:
        torch._foreach_mul_(local, (MAX_NORM / (total.sqrt() + 1e-6)).clamp(max=1))
    return total.sqrt()


def _is_split(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and not all(place.is_replicate() for place in parameter.placements)
