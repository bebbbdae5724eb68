"""Making micro-batches with little padding, and giving each data rank as much work as the others.

A causal model's loss is a sum over rows, and no row depends on what follows its last label. So rows may be shortened,
sorted, and moved between the batches and the ranks of one step.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_parallel.context_parallel.collator import IGNORED_LABEL, WHOLE
from hf_parallel.distributed.collectives import all_to_all
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.engine.dataloader import counted
from hf_parallel.engine.loss_weights import Inputs
from hf_parallel.modeling.router_logits import has_router_loss
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.host_copy import to_device, to_host
from hf_parallel.utils.pytree import map_tensors

_COLUMNS = ("input_ids", "labels", "attention_mask")


class Costs(NamedTuple):
    overhead: int  # of one more micro-batch, in tokens: reading every weight again, and launching every kernel
    multiple: int  # Lengths are multiples of this, as cuDNN plans each shape anew, and compiled kernels like few.


COSTS = {"cpu": Costs(48, 1), "accelerator": Costs(1024, 128)}
_ATTENTION_WIDTHS = 10  # In a row this many times as long as the model is wide, attention costs as much as the rest.
_WORTH_IT = 0.98


def rebalance(model: ParallelModel, batches: Sequence[Inputs]) -> list[Inputs] | None:
    """This rank's micro-batches for the stock causal loss; or None, on all ranks, if the batches stay as they are."""
    mesh, config = model.mesh, model.config
    if (
        not model.decisions.reads_only_backwards
        or model.has_router_loss
        or has_router_loss(model.structure.model)  # It was turned on since.
        or model.rope.needed
        or config.num_microbatches
    ):
        return None
    wholes = [dict(counted(batch)) for batch in batches]
    wholes = to_host(wholes) if all(map(_is_usual, wholes)) else []
    is_watched = model.has_embedding_noise or model.hooks.are_here  # Noise depends on the length, and so may a hook.
    if not all(
        mesh.world.all_gather_object(bool(wholes) and not (is_watched or any(map(_predicts_from_padding, wholes))))
    ):
        return None
    microbatches = len(batches) * config.chunks(len(batches), router_loss=False)
    costs = COSTS["cpu" if mesh.device.type == "cpu" else "accelerator"]
    sizes = model.module.config.hidden_size, model.module.config.max_position_embeddings
    groups = _Rebalancer(mesh, costs, *sizes, microbatches).of(wholes)
    if groups is None:
        return None
    split = model.splitting_collator(dict, stock_loss=any(WHOLE in batch for batch in batches))
    groups = list(map(split, groups))
    return map_tensors(lambda tensor: to_device(tensor, mesh.device), groups)


@dataclass(frozen=True)
class _Rebalancer:
    mesh: Mesh
    costs: Costs
    width: int  # of the model's hidden states
    longest: int  # row that it takes
    microbatches: int  # that the step would have as it is

    def of(self, batches: Sequence[Inputs]) -> list[dict[str, Tensor]] | None:
        """On the host. No micro-batch has more tokens than the largest would have had, or else than one row."""
        rows = [row for batch in batches for row in map(self._rounded, _rows(batch))]
        mine = [len(row) for row in rows], [tuple(batch["input_ids"].shape) for batch in batches]
        lengths, all_shapes = zip(*self.mesh.dp.all_gather_object(mine), strict=True)
        if sum(map(len, lengths)) < self.mesh.dp.size:
            return None
        as_given = max(sum(count * self._work(length) for count, length in each) for each in all_shapes)
        homes = self._homes(lengths)
        loads = [0.0] * self.mesh.dp.size
        for home, length in zip(_flat(homes), _flat(lengths), strict=True):
            loads[home] += self._work(length)
        if max(loads) > _WORTH_IT * as_given:
            return None
        rows = sorted(self._moved(rows, lengths, homes), key=len, reverse=True)
        chunks = -(-self.microbatches // len(batches))
        most = max(-(-count // chunks) * length for each in all_shapes for count, length in each)
        if self.mesh.pp.size > 1:  # Many even micro-batches keep a pipeline full.
            most = min(most, sum(map(len, rows)) // self.microbatches)
        groups = [rows[start:stop] for start, stop in pairwise(self._edges([len(row) for row in rows], most))]
        return [_collated(group) for group in self._in_running_order(groups)]

    def _rounded(self, row: Tensor) -> Tensor:
        """Lengthened by tokens that have no label, but not beyond the model's table of positions."""
        spare = min(-len(row) % self.costs.multiple, self.longest - len(row))
        return torch.cat([row, row.new_tensor([row[-1, 0], IGNORED_LABEL, 1]).expand(spare, -1)]) if spare > 0 else row

    def _work(self, length: int) -> float:
        return length * (1 + length / (_ATTENTION_WIDTHS * self.width))

    def _homes(self, lengths: Sequence[list[int]]) -> list[list[int]]:
        """For each rank's rows, the rank that will run them: the longest first, each to the one with least work."""
        homes = [[0] * len(each) for each in lengths]
        loads = [(0.0, rank) for rank in range(len(lengths))]
        for negative, rank, place in sorted((-n, r, p) for r, each in enumerate(lengths) for p, n in enumerate(each)):
            load, homes[rank][place] = loads[0]
            heapq.heapreplace(loads, (load + self._work(-negative), homes[rank][place]))
        return homes

    def _moved(self, rows: list[Tensor], lengths: Sequence[list[int]], homes: list[list[int]]) -> list[Tensor]:
        data, width = self.mesh.dp, len(_COLUMNS)
        if data.size == 1:
            return rows
        leaving = [[row for row, to in zip(rows, homes[data.rank], strict=True) if to == r] for r in range(data.size)]
        arriving = [
            [n for n, to in zip(*theirs, strict=True) if to == data.rank] for theirs in zip(lengths, homes, strict=True)
        ]
        values = torch.cat([torch.zeros(0, width, dtype=torch.long), *_flat(leaving)]).flatten()
        sizes = [width * sum(map(len, each)) for each in leaving], [width * sum(each) for each in arriving]
        arrived = all_to_all(to_device(values, self.mesh.device), data, *sizes).cpu()
        return list(arrived.view(-1, width).split(_flat(arriving)))

    def _edges(self, lengths: list[int], most: int) -> list[int]:
        """Where to split rows of falling length, so that padding and overhead cost least."""
        overhead: float = self.costs.overhead
        if self.mesh.fsdp.size > 1 and self.mesh.pp.size == 1:  # Each would gather and reduce all weights.
            overhead = math.fsum(map(self._work, lengths))
        best: list[tuple[float, int]] = [(0, 0)] + [(math.inf, 0)] * len(lengths)
        for start, longest in enumerate(lengths):
            for stop in range(start + 1, min(start + max(most // longest, 1), len(lengths)) + 1):
                best[stop] = min(best[stop], (best[start][0] + overhead + (stop - start) * self._work(longest), start))
        edges = [len(lengths)]
        while edges[-1]:
            edges.append(best[edges[-1]][1])
        return edges[::-1]

    def _in_running_order(self, groups: list[list[Tensor]]) -> list[list[Tensor]]:
        """The largest first, so that the others fit where it was. A pipeline fills and drains on small ones."""
        groups = sorted(groups, key=lambda group: len(group) * len(group[0]), reverse=True)
        return groups if self.mesh.pp.size == 1 else groups[1::2][::-1] + groups[::2]


def _is_usual(batch: Inputs) -> bool:
    if not {"input_ids", "labels"} <= batch.keys() <= {*_COLUMNS}:
        return False
    tokens = batch["input_ids"]
    return all(
        isinstance(value, Tensor) and value.ndim == 2 and value.shape == tokens.shape and not value.is_floating_point()
        for value in batch.values()
    )


def _predicts_from_padding(batch: Inputs) -> bool:
    """A padding token that sees no key may attend to the whole row, and then the row's length matters."""
    mask = batch.get("attention_mask")
    return mask is not None and bool(((mask[:, :-1] == 0) & (batch["labels"][:, 1:] != IGNORED_LABEL)).any())


def _rows(batch: Inputs) -> list[Tensor]:
    """Those that have a label, each as [tokens, columns], up to its last label."""
    labels = batch["labels"]
    table = torch.stack([batch.get(name, torch.ones_like(labels)).long() for name in _COLUMNS], -1)
    lengths = ((labels != IGNORED_LABEL) * torch.arange(1, labels.shape[1] + 1)).amax(1).tolist()
    return [row[:length] for row, length in zip(table, lengths, strict=True) if length > 1]


def _collated(rows: list[Tensor]) -> dict[str, Tensor]:
    """Padding at the end needs no mask, and without one attention takes its fastest kernel."""
    is_masked = not all(row[:, 2].all() for row in rows)
    padding = {
        "input_ids": int(rows[0][-1, 0]),
        "labels": IGNORED_LABEL,
        **({"attention_mask": 0} if is_masked else {}),
    }
    return {
        name: pad_sequence(
            [row[:, _COLUMNS.index(name)] for row in rows], batch_first=True, padding_value=padding_value
        )
        for name, padding_value in padding.items()
    }


def _flat(lists: Sequence[list[Any]]) -> list[Any]:
    return [entry for each in lists for entry in each]
