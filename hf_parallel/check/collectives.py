"""Each of torch's collectives on the device, on whole numbers whose sums are exact."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as traceable

from hf_parallel.check.placement import Placement
from hf_parallel.check.results import Findings, Measurement
from hf_parallel.distributed.mesh import Axis, exchange, wait
from hf_parallel.utils import torch_compat

_VALUES = 4096
_COMPILED = "compiled_"  # Compiled blocks call other operators, which a backend may lack though it has the first.


def _broadcast(mine: Tensor) -> Tensor:
    dist.broadcast(mine, src=0)
    return mine


def _all_reduce(mine: Tensor) -> Tensor:
    dist.all_reduce(mine)
    return mine


def _all_gather(mine: Tensor) -> Tensor:
    torch_compat.all_gather_single(arrived := mine.new_zeros(len(mine) * mine.numel()), mine.flatten(), None)
    return arrived


def _reduce_scatter(mine: Tensor) -> Tensor:
    torch_compat.reduce_scatter_single(arrived := torch.zeros_like(mine[0]), mine.flatten(), None)
    return arrived


def _all_to_all(mine: Tensor) -> Tensor:
    dist.all_to_all_single(arrived := torch.zeros_like(mine), mine, [1] * len(mine), [1] * len(mine))
    return arrived


def _send_recv(mine: Tensor) -> Tensor:
    ring, arrived = Axis(dist.group.WORLD), torch.zeros_like(mine)
    dist.all_reduce(arrived)  # NCCL wants a collective as a group's first call.
    wait(exchange([ring.send(mine, (ring.rank + 1) % ring.size), ring.receive(arrived, (ring.rank - 1) % ring.size)]))
    return arrived


# A rank's input has a row for each rank.
COLLECTIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "broadcast": _broadcast,
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "send_recv": _send_recv,
    "compiled_all_reduce": lambda mine: traceable.all_reduce(mine, "sum", _everyone()),
    "compiled_all_gather": lambda mine: traceable.all_gather_tensor(mine, 0, _everyone()),
    "compiled_reduce_scatter": lambda mine: traceable.reduce_scatter_tensor(mine, "sum", 0, _everyone()),
    "compiled_all_to_all": lambda mine: traceable.all_to_all_single(
        mine, [1] * len(mine), [1] * len(mine), _everyone()
    ),
}
# From the inputs of all ranks, and the rank that asks.
_EXPECTED: dict[str, Callable[[Tensor, int], Tensor]] = {
    "broadcast": lambda inputs, rank: inputs[0],
    "all_reduce": lambda inputs, rank: inputs.sum(0),
    "all_gather": lambda inputs, rank: inputs,
    "reduce_scatter": lambda inputs, rank: inputs[:, rank].sum(0),
    "all_to_all": lambda inputs, rank: inputs[:, rank],
    "send_recv": lambda inputs, rank: inputs[rank - 1],
}
PROMISED_BY_GLOO = ("broadcast", "all_reduce")  # on GPUs. Which others it has there depends on the release of torch.


def with_compiled_forms(names: list[str]) -> list[str]:
    return names + [_COMPILED + name for name in names if _COMPILED + name in COLLECTIVES]


def try_collective(placement: Placement, name: str) -> Findings:
    size, rank, measurements = placement.size, dist.get_rank(), []
    if name == "send_recv" and size == 1:
        return Findings(note="It needs two ranks.", is_skipped=True)
    # bf16 holds the whole numbers up to 256, which sums of these signs stay below.
    signs = torch.randint(-1, 2, (size, size, max(_VALUES // size, 64)), generator=torch.Generator().manual_seed(0))
    expected = _EXPECTED[name.removeprefix(_COMPILED)](signs, rank).flatten()
    for label, dtype in [("fp32", torch.float32), *[("bf16", torch.bfloat16)] * placement.has_bf16]:
        arrived = COLLECTIVES[name](signs[rank].to(placement.device, dtype)).flatten().cpu()
        measurements.append(Measurement(f"wrong values in {label}", int((arrived != expected).sum()), 0))
    return Findings(measurements)


def _everyone() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD
