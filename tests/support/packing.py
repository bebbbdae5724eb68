"""Samples that hold several documents, and the ways in which collators mark their boundaries."""

from functools import partial

import torch

from tests.support import models
from tests.support.gpu_kernels import flash_attention, flex_attention, trainer_within, with_attention
from tests.support.parity import Case

DOCUMENTS = [(5, 7, 4), (16,), (9, 7), (2, 3, 11), (8, 8), (4, 4, 4, 4), (13, 3), (1, 15), (6, 10), (7, 2, 7), (3, 13)]


def packed_samples(documents=DOCUMENTS, seed=0):
    rows = models.samples([sum(lengths) for lengths in documents], seed=seed)
    positions = [[place for length in lengths for place in range(length)] for lengths in documents]
    return [{**row, "position_ids": places} for row, places in zip(rows, positions, strict=True)]


def collate_packed(rows, *, marks, flatten=False):
    """`marks` names what the batch has of "mask", "positions" and "boundaries". "padding" masks a part of one row."""
    batch = models.collate(rows)
    batch = {name: value.view(1, -1) for name, value in batch.items()} if flatten else batch
    if "boundaries" in marks:  # as TRL makes them
        starts = batch["position_ids"].flatten() == 0
        edges = torch.tensor([*starts.nonzero()[:, 0], len(starts)], dtype=torch.int32)
        edges = torch.cat([edges, edges[-1:].repeat(-len(edges) % 16)])
        batch |= {
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "seq_idx": starts.cumsum(0).view_as(batch["labels"]) - 1,
        }
        batch["max_length_q"] = batch["max_length_k"] = int(edges.diff().max())
    if "padding" in marks:
        batch["attention_mask"][0, [0, 1, 6, 9, -2, -1]] = 0
    for name, is_kept in (("attention_mask", {"mask", "padding"} & {*marks}), ("position_ids", "positions" in marks)):
        if not is_kept:
            del batch[name]
    return batch


def flash_case(family="llama", marks=("mask", "positions"), flatten=True, name="flash_attention_2", **options):
    return Case(
        family,
        **{"train_data": packed_samples(), "eval_data": packed_samples(seed=1)[:7]},
        collator=partial(collate_packed, marks=marks, flatten=flatten),
        prepare=with_attention(name),
        subclass=trainer_within(flash_attention, flex_attention),
        **options,
    )
