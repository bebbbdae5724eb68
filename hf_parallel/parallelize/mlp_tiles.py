"""`mlp_tiles`: in training, each MLP runs on tiles of the sequence, which its backward pass computes again."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from hf_parallel.modeling.introspection import HOOK_TABLES, is_users_hook
from hf_parallel.modeling.mlps import dense_mlps, routed_experts
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.ops.tiles import in_tiles
from hf_parallel.utils.patching import around_forward, around_own_forward
from hf_parallel.utils.pytree import map_instances, map_tensors, tensors_in


@dataclass(frozen=True)
class Mlps:
    dense: Collection[nn.Module]
    experts: Collection[nn.Module]

    @classmethod
    def of(cls, model: Any, structure: ModelStructure) -> Self:
        """Raises the ValueError that refuses `mlp_tiles`."""
        for adapter in getattr(model, "peft_config", {}).values():
            if adapter.peft_type == "XLORA" or getattr(adapter, "alora_invocation_tokens", None):
                raise ValueError("Activated LoRA and X-LoRA go by a token's place in its row. Remove mlp_tiles.")
        mlps = cls(dense_mlps(structure), routed_experts(structure))
        if not (mlps.dense or mlps.experts):
            raise ValueError(
                f"mlp_tiles finds no MLP in {type(structure.model).__name__}: no module inside a block holds linear "
                "layers and treats each token alone. Remove it, and use activation checkpointing or cp_size."
            )
        if fault := next(filter(None, (_hook_inside(mlp, structure.names[mlp]) for mlp in mlps.all)), None):
            raise fault
        return mlps

    @property
    def all(self) -> list[nn.Module]:
        return [*self.dense, *self.experts]


class MlpTiles:
    """Comes after tensor and expert parallelism. A tile is recomputed with all that they do for its layers."""

    def __init__(
        self, structure: ModelStructure, mlps: Mlps, count: int, defer: Callable[[ValueError], None], *, has_ep: bool
    ) -> None:
        self._names, self._count, self._defer = structure.names, count, defer
        self._dispatching = set(mlps.experts if has_ep else ())
        self.modules = set(mlps.all)
        self.call: Callable[..., Tensor] = _call  # of a tile; `torch.compile` takes its place
        for mlp in mlps.dense:  # Sequence parallelism may gather an MLP's whole input, without the padding.
            around_own_forward(mlp, partial(self._run, mlp))
        for experts in mlps.experts:  # Tensor parallelism swaps their weights around the call.
            around_forward(experts, partial(self._run, experts))

    def _run(self, mlp: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        inputs = tensors_in((args, kwargs))
        if not mlp.training or inputs[0].ndim < 2 or any(x.shape[:-1] != inputs[0].shape[:-1] for x in inputs):
            return forward(*args, **kwargs)
        if fault := _hook_inside(mlp, self._names[mlp]):  # Running it whole would hang if only some ranks have one.
            self._defer(fault)
        # Ranks that meet in an all-to-all need equally many tiles, however few tokens they have.
        count = self._count if mlp in self._dispatching else max(min(self._count, inputs[0].shape[-2]), 1)
        call, switches = _call if mlp in self._dispatching else self.call, _switches_of(mlp)

        def run_tile(*tiles: Tensor) -> Tensor:
            if _switches_of(mlp) != switches:
                self._defer(
                    ValueError(
                        f"The adapters or the training mode of {self._names[mlp]} were switched before its backward "
                        "pass, which would recompute something else. Remove mlp_tiles."
                    )
                )
            given, options = map_instances(_Place, lambda place: tiles[place].contiguous(), arguments)
            return call(forward, *given, **options)

        places = map(_Place, range(len(inputs)))
        arguments = map_tensors(lambda _: next(places), (args, kwargs))
        return in_tiles(run_tile, inputs, count)


class _Place(int):
    """Stands for an input among the arguments. A checkpoint keeps those, and must not keep the input."""


def _call(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, **kwargs)


def _switches_of(mlp: nn.Module) -> list[object]:
    adapters: list[Any] = [layer for layer in mlp.modules() if hasattr(layer, "disable_adapters")]
    return [mlp.training, *((layer.disable_adapters, *layer.active_adapters) for layer in adapters)]


def _hook_inside(mlp: nn.Module, name: str) -> ValueError | None:
    tables = (getattr(layer, table) for layer in mlp.modules() if layer is not mlp for table in HOOK_TABLES)
    if not any(is_users_hook(hook) for table in tables for hook in table.values()):
        return None
    return ValueError(
        f"A hook inside an MLP would see one tile at a time. Put it on {name} itself, or remove mlp_tiles."
    )
