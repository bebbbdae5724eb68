"""Loading whole weights and optimizer state, as the stock Trainer stores them, into shards."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_parallel.seeds import seeded
from hf_parallel.weights.checkpoint import check_shapes, group_members, read_plain, restore_optimizer
from hf_parallel.weights.export import adapter_names
from hf_parallel.weights.from_pretrained import from_pretrained
from hf_parallel.weights.placement import shard_state
from hf_parallel.weights.safetensors_files import SafetensorsFile
from hf_parallel.weights.sharded import ShardedWeights, stored_tensors


def load_weights(weights: ShardedWeights, folder: Path) -> None:
    adapters = adapter_names(weights, with_embeddings=False)
    stored = _adapters(weights, folder) if adapters else _whole_model(weights, folder)
    stored = {weights.names.get(name, name): tensor for name, tensor in stored.items()}
    check_shapes(
        {name: tensor.shape for name, tensor in stored.items()}, weights, adapters or {*weights.layouts}, folder
    )
    for name, tensor in weights.tensors().items():
        if name in stored:
            weights.fill(name, tensor, stored[name])


def load_optimizer(weights: ShardedWeights, optimizer: Optimizer, path: Path) -> None:
    """The file numbers its parameters: group after group, each in the model's order."""
    members, saved = group_members(weights, optimizer), read_plain(path, mmap=True)
    if [len(group["params"]) for group in saved["param_groups"]] != [len(names) for names in members]:
        raise ValueError(f"{path} trains other parameters, or groups them otherwise, than this run's optimizer.")
    parameters, states = weights.parameters(), {}
    for group, names in zip(saved["param_groups"], members, strict=True):
        for number, name in zip(group["params"], names, strict=True):
            if name in parameters and number in saved["state"]:
                states[name] = shard_state(saved["state"][number], name, parameters[name], weights)
    restore_optimizer(optimizer, weights, saved["param_groups"], states)


def _whole_model(weights: ShardedWeights, folder: Path) -> dict[str, Tensor]:
    model: Any = weights.model
    if not isinstance(model, PreTrainedModel):
        return _pending(folder / SAFE_WEIGHTS_NAME)
    try:
        kind = PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
        if kind != model.config.model_type:
            raise ValueError(
                f"{folder / CONFIG_NAME} is of a {kind!r} model, not of a {model.config.model_type!r} one."
            )
        options = {"config": model.config, "dtype": model.dtype, "attn_implementation": "eager"}
        with seeded(0, weights.mesh.device):  # What the file lacks is drawn, which must not disturb the run.
            loaded, report = from_pretrained(type(model), folder, **options, output_loading_info=True)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"Cannot load {folder} as a {type(model).__name__}: {error}") from None
    return {name: tensor for name, tensor in stored_tensors(loaded).items() if name not in report["missing_keys"]}


def _adapters(weights: ShardedWeights, folder: Path) -> dict[str, Tensor]:
    """PEFT leaves the adapter's name out of its keys, and puts all but the default adapter in folders."""
    stored = {}
    for adapter in weights.model.peft_config:  # type: ignore[union-attr]
        names = {
            name.replace(f".modules_to_save.{adapter}", "").replace(f".{adapter}", ""): name for name in weights.names
        }
        tensors = _pending(folder / ("" if adapter == "default" else adapter) / ADAPTER_SAFE_WEIGHTS_NAME)
        stored.update({names.get(key, key): tensor for key, tensor in tensors.items()})
    return stored


def _pending(path: Path) -> dict[str, Tensor]:
    file = SafetensorsFile(path)
    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
