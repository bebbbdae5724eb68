"""Sending the blocks of sharded tensors to the ranks that need them whole."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from hf_parallel.distributed.mesh import exchange, wait
from hf_parallel.distributed.shard_spec import Block, Box, box_shape, index
from hf_parallel.weights.sharded import ShardedWeights

_ON_DEVICE_BYTES = 2**30  # A larger tensor is put together on the host, as the device may have no room for it.


def whole_tensors(weights: ShardedWeights, wanted: Sequence[Sequence[str]]) -> Iterator[tuple[str, Tensor]]:
    """Yield, on the CPU, the tensors that are `wanted` by this rank. All ranks must exhaust this.

    In each round every rank gets one tensor, so that all then copy theirs to the host and write it at the same time.
    """
    world, held = weights.mesh.world, weights.tensors()
    names = {name for each in wanted for name in each} & held.keys()
    mine = {name: [block for block in weights.blocks(name, held[name]) if block.primary] for name in names}
    everyone = world.all_gather_object({name: [block.box for block in blocks] for name, blocks in mine.items()})
    if weights.mesh.device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL takes memory of its own for each new pair of ranks.
    for of_ranks in zip_longest(*wanted):
        received = None
        for receiver, name in enumerate(of_ranks):
            if name and receiver == world.rank:
                received = _receive(weights, name, mine.get(name, []), [boxes.get(name, []) for boxes in everyone])
            elif name:
                for block in mine.get(name, ()):
                    wait(exchange([world.send(block.values.contiguous(), receiver)]))
        if received is not None:
            received = received.cpu()
            yield of_ranks[world.rank], received


def _receive(weights: ShardedWeights, name: str, own: list[Block], boxes_of_ranks: list[list[Box]]) -> Tensor:
    spec, mesh = weights.specs[name], weights.mesh
    fits = spec.shape.numel() * spec.dtype.itemsize <= _ON_DEVICE_BYTES
    whole = torch.empty(spec.shape, dtype=spec.dtype, device=mesh.device if fits else "cpu")
    for block in own:
        whole[index(block.box)] = block.values
    for sender, boxes in enumerate(boxes_of_ranks):
        for box in boxes if sender != mesh.world.rank else ():
            place = whole[index(box)]
            is_direct = whole.device.type == mesh.device.type and place.is_contiguous()
            values = place if is_direct else torch.empty(box_shape(box), dtype=spec.dtype, device=mesh.device)
            wait(exchange([mesh.world.receive(values, sender)]))
            place.copy_(values)
    return whole
