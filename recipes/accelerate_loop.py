"""Fine-tune a causal language model in a hand-written Accelerate loop, in any layout.

accelerate launch --multi_gpu --num_processes 2 recipes/accelerate_loop.py --parallel_config pp=2
"""

from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from causal_lm import Recipe, load_data
from common import ModelArguments, load_tokenizer, pad_after
from llama import blocks
from text_data import DataArguments
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, HfArgumentParser, get_linear_schedule_with_warmup

from hf_parallel import ParallelPlugin


@dataclass
class LoopArguments:
    parallel_config: str | None = field(default=None, metadata={"help": "A layout file, or a list like 'tp=2,pp=2'."})
    output_dir: str = "outputs/accelerate_loop"
    max_steps: int = 10
    per_device_train_batch_size: int = 4
    gradient_accumulation_steps: int = 1
    learning_rate: float = 1e-4
    save_steps: int = field(default=0, metadata={"help": "Save the state this often, to output_dir/state."})
    resume: bool = field(default=False, metadata={"help": "Go on from output_dir/state."})
    seed: int = 42


def held_out_loss(loop: Any, model: torch.nn.Module, loader: DataLoader[Any]) -> float:
    model.eval()
    losses = [loop.evaluate(batch)[0] for batch in loader]
    model.train()
    return float(torch.stack(losses).mean())


def main(source: ModelArguments, data: DataArguments, args: LoopArguments) -> None:
    plugin = ParallelPlugin.from_spec(args.parallel_config) if args.parallel_config else ParallelPlugin()
    accelerator = Accelerator(gradient_accumulation_steps=args.gradient_accumulation_steps)
    torch.manual_seed(args.seed)
    model = plugin.from_pretrained(AutoModelForCausalLM, source.model_name_or_path, dtype=torch.float32)
    tokenizer = load_tokenizer(source, model)
    training, held_out = load_data(data, tokenizer, args.seed, Recipe(blocks, pad_after))

    loop = plugin.prepare(accelerator, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, args.max_steps)
    optimizer, scheduler, train_loader, held_out_loader = accelerator.prepare(
        optimizer,
        scheduler,
        DataLoader(training.shuffle(args.seed), args.per_device_train_batch_size, collate_fn=pad_after),
        DataLoader(held_out, args.per_device_train_batch_size, collate_fn=pad_after),
    )
    state = Path(args.output_dir, "state")
    if args.resume:
        accelerator.load_state(state)
    done, before = scheduler.state_dict()["last_epoch"], held_out_loss(loop, model, held_out_loader)

    windows = chain.from_iterable(map(loop.windows, repeat(train_loader)))
    for step, window in enumerate(islice(windows, done, args.max_steps), done + 1):
        loss = loop.backward(window)
        norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accelerator.print(f"Step {step}: loss {loss:.4f}, gradient norm {norm:.4f}")
        if args.save_steps and step % args.save_steps == 0:
            accelerator.save_state(state)

    accelerator.print(f"Held-out loss: {before:.4f} before, {held_out_loss(loop, model, held_out_loader):.4f} after")
    accelerator.save_model(model, args.output_dir)
    if accelerator.is_main_process:
        tokenizer.save_pretrained(args.output_dir)
    accelerator.end_training()


if __name__ == "__main__":
    main(*HfArgumentParser([ModelArguments, DataArguments, LoopArguments]).parse_args_into_dataclasses())
