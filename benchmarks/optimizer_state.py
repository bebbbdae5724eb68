"""The share of one process's optimizer state that the fuller of two ranks holds, which must be at most 55%."""

import argparse
import sys
import tempfile
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from entrants import arguments
from ranks import on_ranks
from results import table

import hf_parallel

LAYOUTS = ["dp_replicate=2,shard_optimizer=true", "cp=2,shard_optimizer=true", "tp=2", "dp_shard=2"]
OPTIMIZERS = ["adamw_torch_fused", "muon", *["adamw_bnb_8bit"] * bool(find_spec("bitsandbytes"))]
SHAPE = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_hidden_layers": 8}
MOST = 0.55


def state_bytes(layout: str | None, name: str) -> int:
    """Of the memory behind the state's tensors, after two steps."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **SHAPE))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (8, 32))]
    muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2]) if name == "muon" else None
    plugin: Any = layout and hf_parallel.ParallelPlugin.from_spec(layout)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, per_device_train_batch_size=2, max_steps=2, **{} if muon else {"optim": name})
        trainer = hf_parallel.Trainer(model, args, train_dataset=data, optimizers=(muon, None), parallel_plugin=plugin)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    tensors = [v for state in trainer.optimizer.state.values() for v in state.values() if torch.is_tensor(v)]
    storages = [(each.to_local() if hasattr(each, "to_local") else each).untyped_storage() for each in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    layouts, shares = parser.parse_args().layouts, []
    print(table(["optimizer", "one process, MiB", *(f"`{layout}`" for layout in layouts)], []))
    for name in OPTIMIZERS:
        (whole,) = on_ranks(1, "optimizer_state.state_bytes", None, name)
        shares += (row := [max(on_ranks(2, "optimizer_state.state_bytes", each, name)) / whole for each in layouts])
        print(f"| `{name}` | {whole / 2**20:.1f} | {' | '.join(f'{share:.1%}' for share in row)} |", flush=True)
    if max(shares) > MOST:
        sys.exit(f"A rank holds {max(shares):.1%} of the state, which is more than {MOST:.0%}.")


if __name__ == "__main__":
    main()
