"""A tiny model's towers: small images, and the equations between sizes that shrinking each by its name has broken."""

from typing import Any

Settings = dict[str, Any]

_INTO_THE_TEXT = ("out_hidden_size", "adapter_out_dim")
_PATCHES = 4  # along each side of an image
_NORM_GROUPS = 32  # of a convolutional encoder


def with_small_towers(settings: Settings, text_width: int) -> Settings:
    """`settings` have been shrunk."""
    fitted: Settings = {"mm_tokens_per_image": 4}
    for name in ("vision_config", "audio_config", "vq_config"):
        if isinstance(tower := settings.get(name), dict):
            changes = _of_codes(tower) if name == "vq_config" else _of_patches(tower)
            fitted[name] = _updated(tower, changes | dict.fromkeys(_INTO_THE_TEXT, text_width))
    return _updated(settings, fitted)


def _of_patches(tower: Settings) -> Settings:
    changes, width = {}, tower.get("hidden_size", 0)
    if type(tower.get("patch_size")) is type(tower.get("image_size")) is int:
        changes["image_size"] = changes["crop_size"] = min(tower["image_size"], _PATCHES * tower["patch_size"])
    if ratio := tower.get("pixel_shuffle_ratio"):  # Llama 4's projector takes several patches side by side.
        changes |= dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], width)
        changes["intermediate_size"] = int(width / ratio**2)
    if layers := tower.get("intermediate_layers_indices"):  # Mllama's takes several layers' outputs side by side.
        changes["vision_output_dim"] = width * (1 + len(layers))
    return changes


def _of_codes(tower: Settings) -> Settings:
    """An encoder that turns an image into tokens of the vocabulary, as Emu3 has."""
    return {"base_channels": _NORM_GROUPS, "hidden_size": _NORM_GROUPS * tower.get("channel_multiplier", [1])[-1]}


def _updated(settings: Settings, changes: Settings) -> Settings:
    return {name: changes.get(name, value) for name, value in settings.items()}
