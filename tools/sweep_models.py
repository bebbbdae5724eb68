"""Verify a tiny model of each causal language model of Transformers on each axis, for docs/reference/models.md.

Given model types, it runs only those, and keeps the page's other rows. It exits 1 if a tiny model runs and is wrong.
"""

import argparse
import re
import sys
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as MODEL_TYPES

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.verify.ranks import as_a_trial, run_on_new_ranks, world
from hf_parallel.verify.reference import BatchSplit, Reference
from hf_parallel.verify.tiny_model import NoTinyModel, Original, TinyModel, describe, find_tiny_model
from hf_parallel.verify.verdict import judge_tiny_model, prepared_once

AXES = ("tp", "cp", "pp")
VERIFIED, REFUSED, NO_TINY_MODEL, WRONG = OUTCOMES = "verified", "refused", "no tiny model", "WRONG"
CPU, TIMEOUT = torch.device("cpu"), timedelta(seconds=120)
_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
# What some default configs leave out, and every checkpoint of the type gives.
COMPLETIONS: dict[str, dict[str, Any]] = {
    **{model_type: {"head_dim": 128} for model_type in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron": {"num_key_value_heads": 8},
}
INTRODUCTION = """# Models

This page lists every type of causal language model in Transformers {version}. A [tiny model](verify.md#the-tiny-model)
of each type's default config was trained on 2 CPU ranks under tensor, context and pipeline parallelism, and compared
with one process. `make models` writes the page. To check a checkpoint's own config, data parallelism or any other
layout, run `hf-parallel verify`.

- **verified:** The loss and every gradient agree to 1e-4 on a padded batch, and also on a packed one if the model takes
  `position_ids`.
- **refused:** The Trainer raises a `ValueError` with this reason.
- **no tiny model:** Nothing was compared. The Trainer warns about that, and makes its other checks.
"""


def check(model_type: str) -> list[str]:
    """One cell for each axis. They share a tiny model and its reference."""

    def find() -> tuple[tuple[Original, TinyModel], dict[str, Reference]]:
        try:
            with torch.device("meta"):
                config = transformers.AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {}))
                if hasattr(config, "is_decoder"):  # as BERT must be told
                    config.is_decoder = True
                original = Original.of(transformers.AutoModelForCausalLM.from_config(config))
        except Exception as cause:
            raise NoTinyModel(f"its default config does not build ({describe(cause)})") from None
        layout = ParallelConfig(tp_size=2)
        tiny, references = find_tiny_model(original, layout, BatchSplit.of(layout, 2), CPU)
        return (original, tiny), references

    try:
        (original, tiny), references = prepared_once(find)
    except NoTinyModel as cause:
        return [f"{NO_TINY_MODEL}: {_brief(str(cause))}", NO_TINY_MODEL, NO_TINY_MODEL]
    cells = []
    for axis in AXES:
        layout = ParallelConfig.from_spec(f"{axis}=2")
        verdict = judge_tiny_model(original, tiny, references, layout, BatchSplit.of(layout, 2), CPU, TIMEOUT)
        outcome = REFUSED if verdict.stopped and verdict.stopped.is_refusal else WRONG
        cells.append(f"{outcome}: {_brief(verdict.fault)}" if verdict.fault else VERIFIED)
    return cells


def sweep(model_types: list[str], page: Path) -> None:
    for model_type in model_types:
        with as_a_trial(CPU):
            cells = check(model_type)
        if world().rank == 0:
            print(model_type, *cells, sep=" | ", flush=True)
            page.write_text(render({**read_rows(page), model_type: cells}))


def read_rows(page: Path) -> dict[str, list[str]]:
    rows = re.findall(r"^\| `(\S+)` \| (.*) \|$", page.read_text() if page.exists() else "", re.MULTILINE)
    return {model_type: cells.split(" | ") for model_type, cells in rows if model_type in MODEL_TYPES}


def render(rows: Mapping[str, list[str]]) -> str:
    def table(corner: str, lines: Mapping[str, list[str]]) -> str:
        cells = [[corner, *AXES], ["---"] * 4, *([name, *line] for name, line in lines.items())]
        return "".join(f"| {' | '.join(line)} |\n" for line in cells)

    counts = {
        outcome.lower(): [str(sum(row[n].startswith(outcome) for row in rows.values())) for n in range(len(AXES))]
        for outcome in OUTCOMES
    }
    by_type = {f"`{model_type}`": rows[model_type] for model_type in sorted(rows)}
    introduction = INTRODUCTION.format(version=transformers.__version__)
    return "\n".join([introduction, table(f"of {len(rows)} types", counts), table("type", by_type)])


def _brief(reason: str) -> str:
    """Without what the row and the column say, and without the advice."""
    reason = re.sub(r"^cp_size does not work for this \S+ model: |\. (Use|Give|Move) .*|\.$", "", reason)
    reason = re.sub(r"^No layer of \S+ can be sharded: no plan .*", "it has no plan", reason)
    return re.sub(r"([|*<])", r"\\\1", reason if len(reason) < 250 else f"{reason[:240]}...")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs/reference/models.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if name not in MODEL_TYPES]:
        parser.error(f"Transformers has no causal language model of the type {unknown[0]!r}")
    torch.set_num_threads(1)
    run_on_new_ranks(2, partial(sweep, arguments.types or list(MODEL_TYPES), arguments.page), 5 * TIMEOUT)
    return any(cell.startswith(WRONG) for cells in read_rows(arguments.page).values() for cell in cells)


if __name__ == "__main__":
    sys.exit(main())
