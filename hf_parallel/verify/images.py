"""Made-up images for a vision-language model, in the forms that families take them, and their tokens in the text."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hf_parallel.utils.patching import evaluating
from hf_parallel.utils.pytree import tensors_in

Batch = dict[str, Tensor]


def takes_images(model: Any) -> bool:
    """Beside text. Some models are built without their tower."""
    accepted, config = inspect.signature(model.forward).parameters, model.config
    has_pixels = any(name.endswith("pixel_values") for name in accepted)
    return has_pixels and "input_ids" in accepted and getattr(config, "vision_config", config) is not None


def with_images(model: Any, padded: Batch, labelled: Tensor) -> tuple[Batch, Tensor] | None:
    """An image in each row, after one to three tokens. None if the model takes none, or none in a known form."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "vq_config", config)
    token = getattr(config, "image_token_id", getattr(vision, "image_token_id", None))
    if token is None or not takes_images(model):
        return None
    mask = padded["attention_mask"]
    for images, known_count in _forms(vision, len(mask)):
        if images.keys() <= accepted.keys() and (count := known_count or _tokens_of_an_image(model, images)):
            places = mask.argmax(1) + 1 + torch.arange(len(mask)) % 3
            batch = {"input_ids": _inserted(padded["input_ids"], places, count, token)}
            batch["attention_mask"] = _inserted(mask, places, count, 1)
            is_image = (batch["input_ids"] == token).long()
            types = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in accepted), None)
            batch |= {types: is_image} if types else {}
            if "aspect_ratio_mask" in images:  # From its token on, the text attends to an image's tiles.
                batch["cross_attention_mask"] = (
                    is_image.cumsum(1)[..., None, None] * images["aspect_ratio_mask"][:, None]
                )
            return batch | images, _inserted(labelled, places, count, False)
    return None


def _forms(vision: Any, count: int) -> Iterator[tuple[Batch, int | None]]:
    """Each entry has a row for each image, so that it can be split with the text.

    A form comes with the number of an image's tokens, if its models have no `get_image_features` to ask.
    """
    if levels := getattr(vision, "channel_multiplier", None):  # for an encoder that halves it at each, as Emu3's
        side = 2 ** len(levels)
        yield {"pixel_values": torch.randn(count, 3, side, side), "image_sizes": torch.full((count, 2), side)}, None
    patch = getattr(vision, "model_patch_size", None) or getattr(vision, "patch_size", None)
    if type(patch) is not int:
        return
    if merged := getattr(vision, "spatial_merge_size", None):  # a list of patches, as Qwen takes
        values = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        grids = torch.tensor([1, 2 * merged, 2 * merged]).expand(count, -1)
        yield {"pixel_values": torch.randn(count, 4 * merged**2, values), "image_grid_thw": grids}, None
    if pooled := getattr(vision, "pooling_kernel_size", None):  # patches with their places, as Gemma 4 takes
        side = 2 if hasattr(vision, "model_patch_size") else 2 * pooled
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1).expand(count, -1, -1)
        yield {"pixel_values": torch.rand(count, side**2, 3 * patch**2), "image_position_ids": places}, None
    if type(size := getattr(vision, "image_size", None)) is int:
        yield from _tiled_forms(vision, count, size, size // patch)
        yield {"pixel_values": torch.randn(count, 3, size, size)}, None
    yield {"pixel_values": torch.randn(count, 4, 3 * patch**2)}, None  # bare patches, as Fuyu takes


def _tiled_forms(vision: Any, count: int, size: int, patches: int) -> Iterator[tuple[Batch, int]]:
    """A tile has `size` pixels, or so many `patches`, along each side."""
    if tiles := getattr(vision, "max_num_tiles", None):  # padded to the most, for Mllama's cross-attention
        shape = {"aspect_ratio_ids": torch.ones(count, 1, dtype=torch.long)}
        shape["aspect_ratio_mask"] = (torch.arange(tiles) == 0).long().expand(count, 1, -1)
        yield {"pixel_values": torch.randn(count, 1, tiles, 3, size, size), **shape}, 1
    if crop := getattr(vision, "crop_size", None):  # a thumbnail and one tile, as Phi-4 takes
        shape = {"image_sizes": torch.full((count, 2), crop)}
        shape["image_attention_mask"] = torch.ones(count, 2, patches, patches)
        pooled = -(-patches // 2)  # One more token ends each line, and one parts the two.
        yield {"image_pixel_values": torch.randn(count, 2, 3, size, size), **shape}, 2 * pooled * (pooled + 1) + 1


def _tokens_of_an_image(model: Any, images: Batch) -> int | None:
    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    with suppress(Exception), torch.no_grad(), evaluating(model):  # The model's own code may raise anything.
        output = owner.get_image_features(**{name: x[:1].to(model.device) for name, x in images.items()})
        features = output.last_hidden_state if output.pooler_output is None else output.pooler_output
        return sum(part.shape[:-1].numel() for part in tensors_in(features))
    return None


def _inserted(rows: Tensor, places: Tensor, count: int, value: int) -> Tensor:
    parts = ((row[:at], row.new_full([count], value), row[at:]) for row, at in zip(rows, places.tolist(), strict=True))
    return torch.stack([torch.cat(each) for each in parts])
