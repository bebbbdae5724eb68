"""Verify a tiny model of each causal language model of Transformers on each axis, for docs/reference/models.md.

Given model types, it runs only those, and keeps the page's other rows. It exits 1 if a tiny model runs and is wrong.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as MODEL_TYPES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as VISION_TYPES

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.modeling.experts import moe_layers
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.pipeline_parallel.partition import products_of
from hf_parallel.plans.resolve import generic, resolve
from hf_parallel.tensor_parallel.column_row import ColumnRow
from hf_parallel.tensor_parallel.experts import Experts
from hf_parallel.tensor_parallel.linear import Colwise, Rowwise
from hf_parallel.verify.ranks import as_a_trial, run_on_new_ranks, world
from hf_parallel.verify.reference import BatchSplit
from hf_parallel.verify.tiny_model import NoTinyModel, Original, describe, find_tiny_model
from hf_parallel.verify.verdict import Verdict, judge_tiny_model, prepared_once, verify_tiny_model

AXES = ("tp", "cp", "pp", "ep")
OUTCOMES = "verified", "refused", "no experts", "no tiny model", "WRONG"
VERIFIED, REFUSED, NO_EXPERTS, NO_TINY_MODEL, WRONG = OUTCOMES
CPU, TIMEOUT = torch.device("cpu"), timedelta(seconds=120)
_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
_GEMMA4 = {"num_kv_shared_layers": 12}
_CODES = {f"<|visual token {code:06}|>": 151854 + code for code in range(64)}
_EMU3_MARKS = {"<image>": 151646, "<|extra_200|>": 151846}
# What some default configs leave out, and every checkpoint of the type gives.
COMPLETIONS: dict[str, dict[str, Any]] = {
    **{model_type: {"head_dim": 128} for model_type in ("hunyuan_v1_dense", "ministral")},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron": {"num_key_value_heads": 8},
    "emu3": {"vq_config": {"codebook_size": len(_CODES)}, "vocabulary_map": _CODES | _EMU3_MARKS},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
    # These lack a kind of layer that the released checkpoints have.
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "cohere2_moe": {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 3072},
    "gemma4": {"text_config": _GEMMA4 | {"use_bidirectional_attention": "vision"}, "vision_config": {}},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": {"use_bidirectional_attention": "vision"}, "vision_config": {}},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention", "mamba"] * 8},
    **{model_type: {"shared_intermediate_size": 1024} for model_type in ("granitemoeshared", "granitemoe_swa")},
    "inkling_text": {"dense_mlp_idx": 2},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "minimax_m3_vl_text": {"num_hidden_layers": 60, "layer_types": ["full_attention"] * 3 + ["indexed_attention"] * 57},
}
INTRODUCTION = """# Models

This page lists every type of causal language model in Transformers {version}. A [tiny model](verify.md#the-tiny-model)
of each type was trained on 2 CPU ranks under tensor, context, pipeline and expert parallelism, and compared with one
process. It has the type's default config, and any kind of layer that the default lacks and released checkpoints have.
`make models` writes the page. To check a checkpoint's own config, data parallelism or any other layout, run
`hf-parallel verify`.

- **verified:** The loss and every gradient agree to 1e-4 on a padded batch, and also on a packed one if the model takes
  `position_ids`. A model with a tower is verified **with images**, or else **on text alone**.
    - Under tp, a share of the blocks' products with weights is **split**, with one all-reduce for each layer. Another
      may be **gathered**: the weights are sharded, but each product needs a collective, and all ranks repeat the
      attention between them. All ranks repeat the rest.
    - Under cp, a layer that is named as **repeated** runs on whole sequences on every rank.
- **refused:** The Trainer raises a `ValueError` with this reason.
- **no experts:** The default config has no MoE layer on Transformers' experts interface.
- **no tiny model:** Nothing was compared. The Trainer warns about that, and makes its other checks.
"""


def check(model_type: str, axes: Sequence[str]) -> dict[str, str]:
    """One cell for each axis. Where no tiny model can be made with the tower, the text model stands alone."""
    if model_type in VISION_TYPES:
        cells = _check(model_type, transformers.AutoModelForImageTextToText, axes)
        if not any(cell.startswith(NO_TINY_MODEL) for cell in cells.values()):
            return cells
    return _check(model_type, transformers.AutoModelForCausalLM, axes)


def _check(model_type: str, auto: Any, axes: Sequence[str]) -> dict[str, str]:
    """Axes that split a batch alike share a tiny model and its reference."""
    cells, found = {}, dict[BatchSplit, Any]()
    for axis in axes:
        layout = ParallelConfig.from_spec(f"{axis}=2")
        shared = BatchSplit.of(layout if axis == "ep" else ParallelConfig(tp_size=2), 2)
        try:
            original = _original(model_type, auto)
            if axis == "ep" and not moe_layers(ModelStructure(original)):
                cells[axis] = NO_EXPERTS
                continue
            whole = Original.of(original)
            if shared not in found:
                found[shared] = prepared_once(partial(find_tiny_model, whole, ParallelConfig(tp_size=2), shared, CPU))
        except NoTinyModel as cause:
            cells[axis] = f"{NO_TINY_MODEL}: {_brief(str(cause))}" if axis == AXES[0] else NO_TINY_MODEL
            continue
        tiny, references = found[shared]
        verdict = judge_tiny_model(whole, tiny, references, layout, BatchSplit.of(layout, 2), CPU, TIMEOUT)
        if axis == "pp" and verdict.stopped:  # One with more blocks may have a place for the boundary.
            with suppress(NoTinyModel):
                verdict = verify_tiny_model(whole, layout, CPU, TIMEOUT)
        outcome = REFUSED if verdict.stopped and verdict.stopped.is_refusal else WRONG
        cells[axis] = (
            f"{outcome}: {_brief(verdict.fault)}" if verdict.fault else _verified(model_type, original, axis, verdict)
        )
    return cells


def _verified(model_type: str, original: Any, axis: str, verdict: Verdict) -> str:
    structure, has_images = ModelStructure(original), any(each.batch == "image" for each in verdict.comparisons)
    has_tower = structure.towers or model_type in VISION_TYPES
    cell = VERIFIED + (" with images" if has_images else " on text alone" if has_tower else "")
    repeated = {generic(structure.names[layer]).partition("*.")[2] for layer, k in structure.mixers.items() if k.whole}
    if axis == "cp" and repeated:
        return f"{cell}: {' and '.join(sorted(repeated))} repeated"
    if verdict.why_no_images and axis != "tp":
        return f"{cell}: {_brief(verdict.why_no_images.partition(' (')[0])}"
    return f"{cell}: {_shares(structure)}" if axis == "tp" else cell


def _shares(structure: ModelStructure) -> str:
    """Of the products with weights, for one token."""
    model, products = structure.model, products_of(structure.model)
    kinds: dict[torch.nn.Parameter, str] = {}
    for name, rule in resolve(model, {}, 2).items():
        layers = rule.style.members(name) if isinstance(rule.style, ColumnRow) else [name]
        if isinstance(rule.style, ColumnRow | Experts | Colwise | Rowwise):
            kind = "gathered" if isinstance(rule.style, Colwise | Rowwise) else "split"
            kinds |= {weight: kind for layer in layers for weight in model.get_submodule(layer).parameters()}
    totals = defaultdict[str, float](float)
    for weight in {weight for stack in structure.main_stacks for weight in stack.parameters()}:
        totals[kinds.get(weight, "repeated")] += products[weight]
    whole = sum(totals.values())
    shares = {kind: round(100 * totals[kind] / whole) for kind in ("split", "gathered")}
    return ", ".join(f"{share}% {kind}" for kind, share in shares.items() if share or kind == "split")


@lru_cache(1)
def _original(model_type: str, auto: Any) -> Any:
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {}))
            if hasattr(config, "is_decoder"):  # as BERT must be told
                config.is_decoder = True
            return auto.from_config(config)
    except Exception as cause:
        raise NoTinyModel(f"its default config does not build ({describe(cause)})") from None


def sweep(model_types: list[str], page: Path, axes: Sequence[str] = AXES) -> None:
    for model_type in model_types:
        with as_a_trial(CPU):
            cells = check(model_type, axes)
        if world().rank == 0:
            print(model_type, *cells.values(), sep=" | ", flush=True)
            rows = read_rows(page)
            cells = dict(zip(AXES, rows.get(model_type, ()), strict=False)) | cells
            page.write_text(render({**rows, model_type: [cells[axis] for axis in AXES]}))


def read_rows(page: Path) -> dict[str, list[str]]:
    rows = re.findall(r"^\| `(\S+)` \| (.*) \|$", page.read_text() if page.exists() else "", re.MULTILINE)
    return {model_type: cells.split(" | ") for model_type, cells in rows if model_type in MODEL_TYPES}


def render(rows: Mapping[str, list[str]]) -> str:
    def table(corner: str, lines: Mapping[str, list[str]]) -> str:
        cells = [[corner, *AXES], ["---"] * (1 + len(AXES)), *([name, *line] for name, line in lines.items())]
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
    parser.add_argument("--axes", nargs="+", choices=AXES, default=AXES, help="to check again, in rows that exist")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs/reference/models.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.types if name not in MODEL_TYPES]:
        parser.error(f"Transformers has no causal language model of the type {unknown[0]!r}")
    torch.set_num_threads(1)
    run_on_new_ranks(
        2, partial(sweep, arguments.types or list(MODEL_TYPES), arguments.page, arguments.axes), 5 * TIMEOUT
    )
    return any(cell.startswith(WRONG) for cells in read_rows(arguments.page).values() for cell in cells)


if __name__ == "__main__":
    sys.exit(main())
