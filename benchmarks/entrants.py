"""One entrant's training run, as one of its ranks sees it."""

import os
import tempfile
import time
from itertools import pairwise
from typing import Any

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
from contests import Entrant, Settings, Work
from ranks import resident_bytes
from torch import Tensor
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hf_parallel
from hf_parallel.utils.cpu_malloc import keep_freed_memory

LEARNING_RATE, MAX_NORM, IGNORED, LORA_RANK = 5e-5, 1.0, -100, 16
Sample = dict[str, Tensor]


class Clock(transformers.TrainerCallback):
    """A step runs from the end of the one before, so loading data and logging count."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.graphs: list[int] = []  # compiled so far

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()
        self.ends.append(time.perf_counter())
        self.graphs.append(counters["stats"]["unique_graphs"])


class _InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        sampler.shuffle = False  # `batch_rebalance` then deals out the same global batches as the others train on.
        return sampler


def train(entrant: Entrant, settings: Settings, model: str) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    tune_cpu(settings.cpu_tuning)
    clock, data = Clock(), _samples(entrant, settings, AutoConfig.from_pretrained(model).vocab_size)
    run = _in_a_plain_loop if entrant.kind == "stock TP" else _in_the_trainer
    losses, norms = run(entrant, settings, model, data, clock)
    if entrant.compiled and not clock.graphs[-1]:
        raise RuntimeError("Nothing was compiled.")
    ends = clock.ends[settings.warm_up - 1 :]
    return {
        "seconds": [after - before for before, after in pairwise(ends)],
        "peak_bytes": torch.cuda.max_memory_allocated() if settings.on_gpus else resident_bytes("VmHWM"),
        "losses": losses,
        "first_norm": norms[0],
        "late_graphs": clock.graphs[-1] - clock.graphs[settings.warm_up - 1],
    }


def tune_cpu(tuning: str) -> None:
    """Both switches are the ones that users have."""
    torch.backends.mkldnn.enabled = tuning == "ours"  # type: ignore[assignment]
    if tuning == "none":
        os.environ.setdefault("GLIBC_TUNABLES", "")  # It tunes nothing, and we then leave glibc alone.
    elif tuning == "shared":
        keep_freed_memory()


def collate(samples: list[Sample]) -> Sample:
    padding = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
    return {name: pad_sequence([sample[name] for sample in samples], True, padding[name]) for name in samples[0]}


def arguments(folder: str, kind: Any = transformers.TrainingArguments, **options: Any) -> Any:
    """Stock defaults, such as fused AdamW, in fp32 on a CPU and in bf16 mixed precision on a GPU."""
    return kind(
        output_dir=folder,
        use_cpu=not torch.cuda.is_available(),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=MAX_NORM,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **{"bf16": torch.cuda.is_available(), "train_sampling_strategy": "sequential", **options},
    )


def _samples(entrant: Entrant, settings: Settings, vocabulary: int) -> list[Sample]:
    generator, samples = torch.Generator().manual_seed(0), []
    for length, prompt in (row for batch in entrant.work.batches(settings) for row in batch):
        tokens = torch.randint(vocabulary, (length,), generator=generator)
        mask = {"attention_mask": torch.ones_like(tokens)} if entrant.work.is_chat or entrant.kind == "TRL" else {}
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
        build = {"ours": _our_trainer, "TRL": _trl_trainer}.get(entrant.kind, _stock_trainer)
        trainer = build(entrant, settings, name, folder, train_dataset=data, data_collator=collate, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [step["loss"] for step in steps], [step["grad_norm"] for step in steps]


def _arguments_of(entrant: Entrant, settings: Settings, folder: str, data_ranks: int, **options: Any) -> Any:
    rows = entrant.work.rows // data_ranks
    args = arguments(
        folder,
        bf16=entrant.work.is_bf16(settings),
        per_device_train_batch_size=entrant.at_a_time or rows,
        gradient_accumulation_steps=rows // (entrant.at_a_time or rows),
        activation_checkpointing=entrant.option == "checkpointing",
        use_liger_kernel=entrant.option == "Liger",
        torch_compile_backend=settings.compiler if entrant.compiled and entrant.option != "by block" else None,
        **options,
    )
    args._n_gpu = min(args.n_gpu, 1)  # One process would else spread over all GPUs, with nn.DataParallel.
    return args


def _our_trainer(entrant: Entrant, settings: Settings, name: str, folder: str, **options: Any) -> Any:
    plugin = hf_parallel.ParallelPlugin.from_spec(entrant.layout or {})
    data_ranks = entrant.processes(settings) // (plugin.tp_size * plugin.cp_size * plugin.pp_size)
    args = _arguments_of(entrant, settings, folder, data_ranks)
    if entrant.work.one_gpu:
        model = _draw(entrant.work, settings)
    else:
        model = plugin.from_pretrained(AutoModelForCausalLM, name, dtype=torch.float32)
    return hf_parallel.Trainer(model, args, parallel_plugin=plugin, **options)


def _stock_trainer(entrant: Entrant, settings: Settings, name: str, folder: str, **options: Any) -> Any:
    args = _arguments_of(
        entrant,
        settings,
        folder,
        data_ranks := entrant.processes(settings),
        train_sampling_strategy="batch_rebalance" if entrant.option == "batch_rebalance" else "sequential",
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": entrant.option == "sync_each_batch"}},
        ddp_find_unused_parameters=False,
    )
    if entrant.work.one_gpu:
        model = _draw(entrant.work, settings)
    else:  # Accelerate ignores `fsdp=` on a CPU and runs DDP, so FSDP2 comes from Transformers' own loading.
        sizes = {"FSDP2": ["fsdp_size"], "stock EP": ["fsdp_size", "ep_size"]}.get(entrant.kind, [])
        model = _load(name, **dict.fromkeys(sizes, data_ranks))
    if entrant.option == "FlashAttention":
        model.set_attn_implementation("flash_attention_2")
    if entrant.option == "by block":  # Masks are then made outside the graphs, where a causal one can be left out.
        for block in model.get_decoder().layers:
            block.compile(backend=settings.compiler)
    trainer = _InOrder(model, args, **options)
    if entrant.kind == "DDP":
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    return trainer


def _trl_trainer(entrant: Entrant, settings: Settings, name: str, folder: str, **options: Any) -> Any:
    """`SFTTrainer`, whose fused head never holds all the logits."""
    import trl  # Slow to import, and optional.

    as_given = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
    args = _arguments_of(entrant, settings, folder, 1, kind=trl.SFTConfig, **as_given)
    # It insists on a `Dataset`, and on a tokenizer, which has nothing to do here.
    options["train_dataset"] = datasets.Dataset.from_list(options["train_dataset"]).with_format("torch")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0}, "</s>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    return trl.SFTTrainer(_draw(entrant.work, settings), args, processing_class=tokenizer, **options)


def _draw(work: Work, settings: Settings) -> Any:
    """The same random weights for every entrant. Those that LoRA freezes are in bf16, and trained ones in fp32."""
    config = AutoConfig.from_pretrained(work.model)
    torch.manual_seed(0)
    with torch.device(settings.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if work.lora else torch.float32)
    if not work.lora:
        return model
    import peft  # Slow to import, and optional.

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    return peft.get_peft_model(model, adapter)


def _load(name: str, **degrees: int) -> Any:
    config = DistributedConfig(**degrees) if degrees else None
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, distributed_config=config)
    if degrees and not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise RuntimeError(f"Transformers did not shard {name} for {degrees}.")
    if "ep_size" in degrees and not any(getattr(part, "_is_expert_parallel", False) for part in model.modules()):
        raise RuntimeError(f"Transformers found no experts to spread in {name}.")
    return model


def _in_a_plain_loop(
    entrant: Entrant, settings: Settings, name: str, data: list[Sample], clock: Clock
) -> tuple[list[float], list[float]]:
    """Transformers' tensor parallelism, with the Trainer's optimizer and clipping."""
    model, losses, norms = _load(name, tp_size=settings.ranks).train(), [], []
    if entrant.compiled:
        model.compile(backend=settings.compiler)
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
