"""Made-up images for a vision-language model, in the forms that families take them, and their tokens in the text."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hf_parallel.utils.pytree import tensors_in

Batch = dict[str, Tensor]


def with_images(model: Any, padded: Batch, labelled: Tensor) -> tuple[Batch, Tensor] | None:
    """An image in each row, after one to three tokens. None if the model takes none, or none in a known form."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    token = getattr(config, "image_token_id", None)
    if token is None or getattr(config, "vision_config", None) is None:
        return None
    mask = padded["attention_mask"]
    for images in _forms(config.vision_config, len(mask)):
        if images.keys() <= accepted.keys() and (count := _tokens_of_an_image(model, images)):
            places = mask.argmax(1) + 1 + torch.arange(len(mask)) % 3
            batch = {"input_ids": _inserted(padded["input_ids"], places, count, token)}
            batch["attention_mask"] = _inserted(mask, places, count, 1)
            types = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in accepted), None)
            batch |= {types: (batch["input_ids"] == token).long()} if types else {}
            return batch | images, _inserted(labelled, places, count, False)
    return None


def _forms(vision: Any, count: int) -> Iterator[Batch]:
    """Each entry has a row for each image, so that it can be split with the text."""
    patch = getattr(vision, "model_patch_size", None) or getattr(vision, "patch_size", None)
    if type(patch) is not int:
        return
    if merged := getattr(vision, "spatial_merge_size", None):  # a list of patches, as Qwen takes
        values = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        grids = torch.tensor([1, 2 * merged, 2 * merged]).expand(count, -1)
        yield {"pixel_values": torch.randn(count, 4 * merged**2, values), "image_grid_thw": grids}
    if pooled := getattr(vision, "pooling_kernel_size", None):  # patches with their places, as Gemma 4 takes
        side = 2 if hasattr(vision, "model_patch_size") else 2 * pooled
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1).expand(count, -1, -1)
        yield {"pixel_values": torch.rand(count, side**2, 3 * patch**2), "image_position_ids": places}
    if type(size := getattr(vision, "image_size", None)) is int:
        yield {"pixel_values": torch.randn(count, 3, size, size)}


def _tokens_of_an_image(model: Any, images: Batch) -> int | None:
    with suppress(Exception), torch.no_grad():  # The model's own code may raise anything.
        output = model.base_model.get_image_features(**{name: x[:1].to(model.device) for name, x in images.items()})
        return sum(features.shape[:-1].numel() for features in tensors_in(output.pooler_output))
    return None


def _inserted(rows: Tensor, places: Tensor, count: int, value: int) -> Tensor:
    parts = ((row[:at], row.new_full([count], value), row[at:]) for row, at in zip(rows, places.tolist(), strict=True))
    return torch.stack([torch.cat(each) for each in parts])
