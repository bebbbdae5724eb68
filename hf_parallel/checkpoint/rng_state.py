"""The states of the random generators, in a checkpoint."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_parallel.checkpoint import sharded_state
from hf_parallel.utils.rng import default_generators

RANDOM_STATE_NAME = "random_state.pt"


def random_state(device: torch.device) -> dict[str, Any]:
    """Only data loading and sampling need it: dropout is seeded by the step."""
    kind, keys, *rest = np.random.get_state()
    numpy = (kind, np.asarray(keys).tolist(), *rest)
    on_device = {each.device.type: each.get_state() for each in default_generators(device)[1:]}
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state(), **on_device}


def load_random_state(folder: Path, data_rank: int, device: torch.device) -> None:
    states = sharded_state.read_plain(folder / RANDOM_STATE_NAME)
    state = states[data_rank % len(states)]
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for generator in default_generators(device)[1:] if device.type in state else ():
        generator.set_state(state[device.type])
