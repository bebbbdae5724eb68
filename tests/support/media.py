"""Samples with any number of images or clips, in the form that each family takes."""

from functools import partial
from itertools import cycle

import torch

from tests.support import models
from tests.support.parity import LENGTHS, Case

_PATCHES = torch.cartesian_prod(torch.arange(4), torch.arange(4))
_SHAPES = {"llava": (3, 8, 8), "gemma3": (3, 8, 8), "mistral3": (3, 8, 16), "qwen2_audio": (5, 16)}
_SHAPES |= dict.fromkeys(["granite4_vision", "phi4_multimodal"], (2, 3, 8, 8))  # a thumbnail and one tile
_TOKENS = {"granite4_vision": 10, "phi4_multimodal": 13}


def _samples(family, counts):
    """An image's tokens lie between a start and an end token. Every other one of Qwen's is twice as wide."""
    generator, made, widths = torch.Generator().manual_seed(0), [], cycle([1, 2] if "qwen3" in family else [1])
    for row, count in zip(models.samples(LENGTHS), cycle(counts), strict=False):
        mine = [next(widths) for _ in range(count)]
        start = [token for width in mine for token in (68, *[0] * _TOKENS.get(family, 4) * width, 69)]
        ids = start + row["input_ids"]
        text = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(start) + row["labels"]}
        shapes = [_SHAPES.get(family, (16 * width, 12)) for width in mine]
        made.append((text, [torch.randn(shape, generator=generator) for shape in shapes]))
    return made


def _collate(family, rows, side="right"):
    batch, images = models.collate([text for text, _ in rows], side), [image for _, each in rows for image in each]
    types = {"mm_token_type_ids": (batch["input_ids"] == 0).long()}
    if not images:
        return batch
    if "qwen3" in family:
        grids = torch.tensor([[1, 4, len(image) // 4] for image in images])
        return batch | types | {"pixel_values": torch.cat(images), "image_grid_thw": grids}
    if family == "qwen2_audio":
        mask = torch.ones(len(images), 16, dtype=torch.long)
        return batch | {"input_features": torch.stack(images), "feature_attention_mask": mask}
    sizes = {"image_sizes": torch.full((len(images), 2), 8)}
    if family == "phi4_multimodal":
        mask = torch.ones(len(images), 2, 4, 4)
        return batch | sizes | {"image_pixel_values": torch.stack(images), "image_attention_mask": mask}
    others = {
        "granite4_vision": sizes,
        "mistral3": sizes,
        "gemma3": {"token_type_ids": types["mm_token_type_ids"]},
        "gemma4": types | {"image_position_ids": _PATCHES.repeat(len(images), 1, 1)},
    }
    return batch | {"pixel_values": torch.stack(images)} | others.get(family, {})


def media_case(family, counts=(2, 0, 1), side="right", **options):
    """Rows have `counts` images, in turn."""
    data = _samples(family, counts)
    return Case(family, train_data=data, eval_data=data[:7], collator=partial(_collate, family, side=side), **options)
