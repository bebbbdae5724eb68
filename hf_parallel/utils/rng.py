"""Seeds and random streams, which differ between ranks where they must and replay when asked.

Dropout, as a layer, a function or part of a kernel, reads the default generator. So we reseed that generator for a
stretch of code and keep none of our own: activation checkpointing then replays every mask without knowing of us.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy
import torch


def mix(*parts: object) -> int:
    """A seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def draw() -> int:
    """A seed from the default CPU generator, which costs no wait for a GPU."""
    return int(torch.randint(2**56, (), device="cpu"))


def default_generators(device: torch.device) -> list[torch.Generator]:
    generators = [torch.default_generator]
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        generators.append(module.default_generators[module.current_device() if device.index is None else device.index])
    return generators


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run the body on its own stream, then put the default generators back."""
    generators = default_generators(device)
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def seeded_everywhere(seed: int, device: torch.device) -> Iterator[None]:
    """Python's and NumPy's generators too, for a user's code."""
    states = random.getstate(), numpy.random.get_state()
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    try:
        with seeded(seed, device):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def own_stream(device: torch.device, *parts: object, advances: bool = True) -> AbstractContextManager[None]:
    """A stream that depends on `parts`, and if it `advances` on the present one. Compiled code has no dropout here."""
    return nullcontext() if torch.compiler.is_compiling() else seeded(mix(draw() if advances else 0, *parts), device)
