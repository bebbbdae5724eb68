"""Loading whole weights and optimizer state, as the stock Trainer stores them, into shards."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_parallel.checkpoint.optimizer_state import group_members, restore_optimizer
from hf_parallel.checkpoint.sharded_state import adapter_names, check_shapes, read_plain
from hf_parallel.data_parallel.sharded_optimizer import placement_of
from hf_parallel.utils.rng import seeded
from hf_parallel.weights.from_pretrained import from_pretrained
from hf_parallel.weights.safetensors_files import SafetensorsFile
from hf_parallel.weights.sharded import ShardedWeights, stored_tensors

_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")


def load_weights(weights: ShardedWeights, folder: Path) -> None:
    adapters = adapter_names(weights, with_embeddings=False)
    stored = _adapters(weights, folder) if adapters else _whole_model(weights, folder)
    _load(weights, stored, adapters or {*weights.specs}, folder)


def load_frozen_weights(weights: ShardedWeights, folder: Path) -> None:
    """Beside adapters, PEFT stores the frozen weights that the base model would not bring back: resized embeddings."""
    if adapters := adapter_names(weights, with_embeddings=False):
        stored = _adapters(weights, folder)
        _load(weights, {name: stored[name] for name in stored.keys() & weights.names.keys() - adapters}, set(), folder)


def load_optimizer(weights: ShardedWeights, optimizer: Optimizer, path: Path) -> None:
    """The file only numbers its parameters, group after group, so the optimizer must list them as that one did."""
    saved, parameters = read_plain(path, mmap=True), weights.parameters()
    names = {parameter: name for name, parameter in parameters.items()}
    mine = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
    members = group_members(weights, optimizer) if weights.mesh.pp.size > 1 else mine
    if mine != [[name for name in group if name in parameters] for group in members]:
        raise ValueError(
            f"{path} numbers its parameters, and this optimizer does not list them in the model's order. "
            "Resume once without pp_size, and save a checkpoint that has their names."
        )
    other_parameters = ValueError(f"{path} trains other parameters, or orders them otherwise, than this optimizer.")
    if [len(group["params"]) for group in saved["param_groups"]] != [len(group) for group in members]:
        raise other_parameters
    states, placement = {}, placement_of(optimizer, weights)
    for group, group_names in zip(saved["param_groups"], members, strict=True):
        for number, name in zip(group["params"], group_names, strict=True):
            state = saved["state"].get(number, {})
            if any(state[key].shape != weights.specs[name].shape for key in _MOMENTS if state.get(key) is not None):
                raise other_parameters
            if state and name in parameters:
                states[name] = placement.share_of(name, state)
    restore_optimizer(optimizer, weights, saved["param_groups"], states)


def _load(weights: ShardedWeights, stored: dict[str, Tensor], needed: set[str], folder: Path) -> None:
    stored = {weights.names.get(name, name): tensor for name, tensor in stored.items()}
    check_shapes({name: tensor.shape for name, tensor in stored.items()}, weights, needed, folder)
    for name, tensor in weights.tensors().items():
        if name in stored:
            weights.fill(name, tensor, stored[name])


def _whole_model(weights: ShardedWeights, folder: Path) -> dict[str, Tensor]:
    model: Any = weights.model
    if not isinstance(model, PreTrainedModel):
        return _lazy_tensors(folder / SAFE_WEIGHTS_NAME)
    try:
        theirs, ours = PreTrainedConfig.get_config_dict(folder)[0].get("model_type"), model.config.model_type
        if theirs != ours:
            raise ValueError(f"{folder / CONFIG_NAME} is of a {theirs!r} model, not of a {ours!r} one.")
        with seeded(0, weights.mesh.device):  # What the file lacks is drawn, which must not disturb the run.
            loaded, report = from_pretrained(
                type(model),
                folder,
                config=model.config,
                dtype=torch.promote_types(model.dtype, torch.float32),  # Each weight is rounded to its own dtype later.
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (OSError, RuntimeError) as error:
        raise ValueError(f"Cannot load {folder} as a {type(model).__name__}: {error}") from None
    # What does not fit the class as its config builds it may fit the model, if the script has replaced a layer.
    unfit = {*report["unexpected_keys"], *(name for name, *_ in report["mismatched_keys"])}
    files = [_lazy_tensors(path) for path in folder.glob("model*.safetensors")] if unfit else []
    return {
        **{name: t for name, t in stored_tensors(loaded).items() if name not in {*report["missing_keys"], *unfit}},
        **{name: tensor for file in files for name, tensor in file.items() if name in unfit},
    }


def _adapters(weights: ShardedWeights, folder: Path) -> dict[str, Tensor]:
    """PEFT leaves the adapter's name out of its keys, and puts all but the default adapter in folders."""
    stored = {}
    for adapter in weights.model.peft_config:  # type: ignore[union-attr]
        names = {_peft_key(name, adapter): name for name in weights.names}
        tensors = _lazy_tensors(folder / ("" if adapter == "default" else adapter) / ADAPTER_SAFE_WEIGHTS_NAME)
        stored.update({names.get(_peft_key(key, adapter), key): tensor for key, tensor in tensors.items()})
    return stored


def _peft_key(name: str, adapter: str) -> str:
    """What a parameter's name and its key in an adapter file have in common."""
    parts = name.removeprefix("base_model.model.").removesuffix(".weight").split(".")
    key = ".".join(part for part in parts if part not in (adapter, "modules_to_save"))
    return "prompt_embeddings" if key == "prompt_encoder.embedding" else key


def _lazy_tensors(path: Path) -> dict[str, Tensor]:
    file = SafetensorsFile(path)
    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
