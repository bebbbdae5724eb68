"""What `log_throughput` measures inside a model: a rank's own time, the bubble, and the load of the experts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.collator import IGNORED_LABEL, tokens_of
from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.expert_parallel.load import ExpertLoad
from hf_parallel.modeling.experts import moe_layers
from hf_parallel.modeling.flops import ModelFlops
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.pipeline_parallel.bubble import BubbleMeter
from hf_parallel.utils.host_copy import to_device
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.stopwatch import Stopwatch


class Meters:
    """Comes before all axes, while the model is whole. It measures only the forward passes that train."""

    def __init__(self, structure: ModelStructure, mesh: Mesh, *, shifts_labels: bool) -> None:
        self._mesh, self._shifts_labels, self._is_measuring = mesh, shifts_labels, False
        self.flops, layers = ModelFlops.of(structure), moe_layers(structure)
        self.expert_load = ExpertLoad(structure, layers, mesh) if layers else None
        self.bubble = BubbleMeter(mesh.device) if mesh.pp.size > 1 else None
        # Ranks wait for each other, so a step takes all of them as long. This times only what has no collective in it.
        self.own_work = Stopwatch(mesh.device)
        if mesh.world.size > 1 and mesh.dims.size("tp", "cp", "ep") == 1:
            for block in structure.blocks:
                around_forward(block, self._timed)

    @contextmanager
    def measuring(self, batch: Mapping[str, Any]) -> Iterator[None]:
        """Around a forward pass. `batch` is on the host, with whole sequences; or empty, if the rows are not known."""
        counting = self.expert_load.counting(self._my_real_tokens(batch)) if self.expert_load else nullcontext()
        with counting, temporarily(self, "_is_measuring", True):
            yield

    def catch_up(self) -> None:
        """Reads the events that a GPU has passed, so that they do not pile up until the next log."""
        self.own_work.catch_up()
        if self.bubble:
            self.bubble.catch_up()

    def bookmark(self) -> Callable[[], None]:
        """Gives a function that takes back the tokens that are counted from now on, as a step may start again."""
        if (load := self.expert_load) is None:
            return lambda: None
        counts = load.counts.clone()
        return lambda: setattr(load, "counts", counts.clone())

    def real_tokens(self, batch: Mapping[str, Any]) -> Tensor | None:
        """True but for padding. What follows a causal model's last label counts as such, since it may be trimmed."""
        if not isinstance(tokens := tokens_of(batch), Tensor) or tokens.ndim < 2:
            return None
        is_real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        mask, labels = batch.get("attention_mask"), batch.get("labels")
        if isinstance(mask, Tensor) and mask.shape == is_real.shape:
            is_real &= mask != 0
        if self._shifts_labels and isinstance(labels, Tensor) and labels.shape == is_real.shape:
            has_label = labels != IGNORED_LABEL
            is_real &= (has_label.flip(1).cumsum(1).flip(1) > 0) & has_label[:, 1:].any(1, keepdim=True)
        return is_real

    def _my_real_tokens(self, batch: Mapping[str, Any]) -> Tensor | None:
        if (is_real := self.real_tokens(batch)) is None:
            return None
        if (context := self._mesh.cp).size > 1:
            is_real = Split.of_batch(batch, len(is_real), is_real.shape[1], context.size).take(is_real, context.rank)
        return to_device(is_real, self._mesh.device)

    def _timed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_measuring:
            return forward(*args, **kwargs)
        self.own_work.start()
        output = forward(*args, **kwargs)
        self.own_work.stop()
        return output
