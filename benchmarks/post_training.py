"""What a rank holds of DPO's two models, and what gathering weights once, or generating in groups, gives GRPO."""

import random
import string
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from typing import Any
from unittest import mock

import datasets
import tokenizers
import torch
import transformers
import trl
from own_loss import Clock
from ranks import on_ranks
from results import table

import hf_parallel
from hf_parallel.distributed.shard_spec import local
from hf_parallel.parallelize import generate

# Llama 3 8B at a sixteenth of its width, as the number of blocks decides how evenly stages can be filled.
FOR_DPO = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 32, "vocab_size": 8016}
FOR_GRPO = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "vocab_size": 4096}
NEW_TOKENS, STEPS = 32, 3


def _trainer(name: str, folder: str, layout: str, args: dict[str, Any], **options: Any) -> Any:
    hf_parallel.install(hf_parallel.ParallelPlugin.from_spec(layout))
    draw, symbols = random.Random(0), ["<pad>", "</s>", *string.ascii_letters]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: at for at, symbol in enumerate(symbols)}, []))
    columns = ("prompt", "chosen", "rejected") if name == "DPO" else ("prompt",)
    rows = [{column: "".join(draw.choices(string.ascii_letters, k=16)) for column in columns} for _ in range(64)]
    usual = {"use_cpu": not torch.cuda.is_available(), "bf16": torch.cuda.is_available(), "disable_tqdm": True}
    usual |= {"activation_checkpointing": False}
    trainer = getattr(trl, f"{name}Trainer")(
        model=folder,
        args=getattr(trl, f"{name}Config")(folder, save_strategy="no", max_steps=STEPS, **usual, **args),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=letters, pad_token="<pad>", eos_token="</s>"
        ),
        **options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def shares_held(folder: str, layout: str) -> list[float]:
    """Of the policy and the reference, after training."""
    trainer = _trainer("DPO", folder, layout, {"per_device_train_batch_size": 2})
    trainer.train()
    whole = sum(
        trainer._parallel.weights.specs[name].shape.numel() for name in trainer._parallel.weights.parameter_names
    )
    return [sum(local(p).numel() for p in model.parameters()) / whole for model in (trainer.model, trainer.ref_model)]


def seconds(folder: str, layout: str, rows: int, is_plain: bool) -> tuple[float, float]:
    """Of the fastest step, and of the fastest call of `generate`."""
    args: dict[str, Any] = {"per_device_train_batch_size": rows, "max_completion_length": NEW_TOKENS}
    args |= {"ds3_gather_for_generation": not is_plain, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    trainer = _trainer("GRPO", folder, layout, args, reward_funcs=_lengths, callbacks=[clock := Clock()])
    stock, calls = trainer.model.generate, []

    def timed(**inputs: Any) -> Any:
        start, tokens = time.perf_counter(), stock(**inputs)
        calls.append(time.perf_counter() - start)
        return tokens

    trainer.model.generate = timed
    with mock.patch.object(generate, "can_be_grouped", lambda _: False) if is_plain else nullcontext():
        trainer.train()
    return min(end - start for start, end in pairwise(clock.ends)), min(calls)


def _lengths(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) + ids[0] / 1000 for ids in completion_ids]


def print_shares(folder: str) -> None:
    config = transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=2, **FOR_DPO)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    rows = []
    for layout in ("tp=2", "pp=2"):
        by_model = zip(*on_ranks(2, "post_training.shares_held", folder, layout), strict=True)
        rows.append([f"`{layout}`", *(f"{max(shares):.1%}" for shares in by_model)])
    print(table(["DPO under", "of the policy", "of the reference"], rows), flush=True)


def print_speeds(folder: str) -> None:
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=8, **FOR_GRPO)).save_pretrained(folder)
    rows = []
    for layout, batch in (("dp_shard=2", 8), ("pp=2", 64)):
        plain, ours = (max(on_ranks(2, "post_training.seconds", folder, layout, batch, x)) for x in (True, False))
        cells = (f"{a:.2f}, {b:.2f} ({a / b:.2f} x)" for a, b in zip(plain, ours, strict=True))
        rows.append([f"`{layout}`", str(batch), *cells])
    print(table(["GRPO under", "rows", "step: plain s, our s", "`generate`: plain s, our s"], rows))


def main() -> None:
    for part in (print_shares, print_speeds):
        with tempfile.TemporaryDirectory() as folder:
            part(folder)


if __name__ == "__main__":
    main()
