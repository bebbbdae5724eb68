"""The states of the random generators, in a checkpoint."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_parallel.checkpoint import sharded_state

RANDOM_STATE_NAME = "random_state.pt"


def random_state() -> dict[str, Any]:
    """Only data loading needs it: dropout is seeded by the step."""
    kind, keys, *rest = np.random.get_state()
    numpy = (kind, np.asarray(keys).tolist(), *rest)
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}


def load_random_state(folder: Path, data_rank: int) -> None:
    states = sharded_state.read_plain(folder / RANDOM_STATE_NAME)
    state = states[data_rank % len(states)]
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
