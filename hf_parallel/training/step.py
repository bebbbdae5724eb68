"""One global batch, from the collator's output to reduced gradients or to predictions."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context.collator import WHOLE, obstacle, padded_length, tokens_of
from hf_parallel.modules import map_tensors
from hf_parallel.parallelize import ParallelModel
from hf_parallel.pipeline.microbatch import scatter_inputs
from hf_parallel.seeds import mix
from hf_parallel.training.data import Filler
from hf_parallel.training.gradients import reduce_gradients
from hf_parallel.training.guards import watching_the_loss
from hf_parallel.training.weighing import (
    Inputs,
    ItemCount,
    Reduction,
    Size,
    find_reduction,
    rows_of,
    size_of,
    with_one_label,
)

LossFunction = Callable[[dict[str, Any]], Tensor]
# From inputs to the loss, if there are labels, and whatever else is wanted.
Predictor = Callable[[dict[str, Any]], tuple[Tensor | None, Any]]
# With this many micro-batches for each pipeline rank, 1F1B idles for less than a fifth of a step.
_MICROBATCHES_PER_RANK = 4


@dataclass(frozen=True)
class _Piece:
    """A micro-batch. One of size zero runs like any other, and counts for nothing."""

    inputs: dict[str, Any]
    whole: dict[str, Any] | None  # the inputs before the collator cut their sequences, if it did
    size: Size


class Stepper:
    """`custom_loss` says that the loss is the user's own, and may reduce its terms in any way."""

    def __init__(self, model: ParallelModel, *, shifts_labels: bool, custom_loss: bool) -> None:
        self.model, self._mesh = model, model.mesh
        self._shifts_labels, self._custom_loss = shifts_labels, custom_loss
        self._reduction = None if custom_loss else Reduction.MEAN_OF_LABELS
        self._guessed = False  # whether a loss was weighted without knowing its reduction

    def train(self, batches: Sequence[Inputs], loss_of: LossFunction, seed: int, loss_scale: float = 1.0) -> Tensor:
        """Leave the gradient of the global batch, times `loss_scale`, on the parameters. Returns its loss."""
        pieces, total = self._cut(batches)
        loss = self._train(pieces, total, loss_of, seed, loss_scale)
        if self._learn_reduction(pieces, lambda inputs: (loss_of(inputs), None)):
            self.model.module.zero_grad()
            loss = self._train(pieces, total, loss_of, seed, loss_scale)
        reduce_gradients(self.model.weights)
        return loss

    def evaluate(self, batch: Inputs, predict: Predictor) -> tuple[Tensor | None, list[Any]]:
        """The loss of the global batch, and what `predict` gave for each micro-batch of this replica."""
        pieces, total = self._cut([batch])
        results = self._infer(pieces, predict)
        outputs = [output for piece, (_, output) in zip(pieces, results, strict=True) if piece.size.rows]
        outputs = outputs or [results[0][1]]  # A filler still has to show the shapes.
        has_loss = results[0][0] is not None

        def global_loss() -> Tensor:
            pairs = zip(pieces, results, strict=True) if has_loss else ()
            losses = [self._weighted(loss, piece, total)[1] for piece, (loss, _) in pairs]
            return self._sum_over_ranks(losses, counts=self._mesh.pp.rank == 0)  # Every stage has these losses.

        loss = global_loss()
        if self._learn_reduction(pieces, predict):
            loss = global_loss()
        return (loss if total.labels else loss * math.nan) if has_loss else None, outputs

    def _cut(self, batches: Sequence[Inputs]) -> tuple[list[_Piece], Size]:
        """This rank's micro-batches, as many as any other data rank has, and the size of the global batch."""
        config = self.model.config
        filling = -(-_MICROBATCHES_PER_RANK * config.pp_size // len(batches)) if config.pp_size > 1 else 1
        pieces: list[_Piece] = []
        with self._mesh.data.failing_together():
            for batch in batches:
                self._check(batch)
                for inputs in scatter_inputs(batch, rows_of(batch), config.num_microbatches or filling):
                    whole = inputs.pop(WHOLE, None)
                    size = size_of(whole or inputs, shifts_labels=self._shifts_labels)
                    pieces.append(_Piece(inputs, whole, Size() if isinstance(batch, Filler) else size))

        real = [piece for piece in pieces if piece.size.rows]
        reach = max((_last_position(p.whole or p.inputs) for p in real), default=0) if self.model.rope.needed else 0
        mine = len(pieces), sum((piece.size for piece in pieces), Size()), reach
        counts, sizes, reaches = zip(*self._mesh.data.gather_objects(mine), strict=True)
        self.model.rope.last_position = max(reaches)
        return pieces + [replace(pieces[-1], size=Size())] * (max(counts) - len(pieces)), sum(sizes, Size())

    def _check(self, batch: Inputs) -> None:
        if self.model.context and (reason := obstacle(batch.get(WHOLE, batch))):
            raise ValueError(f"cp_size cannot cut this batch: {reason}. Or use tp_size or dp_shard_size.")
        if self.model.stages and not isinstance(tokens_of(batch), Tensor):
            raise ValueError("pp_size needs input_ids in each batch, to know what passes between stages. Use tp_size.")

    def _train(self, pieces: list[_Piece], total: Size, loss_of: LossFunction, seed: int, loss_scale: float) -> Tensor:
        model, losses = self.model, []

        def objective(piece: _Piece) -> Tensor:
            unlabelled = self._custom_loss and not piece.size.labels
            loss = loss_of(with_one_label(piece.inputs) if unlabelled else dict(piece.inputs))
            weighted, value = self._weighted(loss * 0 if unlabelled else loss, piece, total)
            losses.append(value)
            return weighted * loss_scale

        def forward(stage: int, number: int, received: Tensor | None) -> Tensor:
            return self._run(objective, pieces[number], stage, received, mix(seed, number))

        if model.pipeline is None:
            for number in range(len(pieces)):
                forward(0, number, None).backward()
        else:
            # Splitting the backward pass of a checkpointed block would recompute it for each of its weights.
            recomputes = any(getattr(module, "gradient_checkpointing", False) for module in model.module.modules())
            with model.fsdp.one_reduction() if model.fsdp else nullcontext():
                model.pipeline.train(forward, [*map(self._boundary, pieces)], split_backward=not recomputes)
        return self._sum_over_ranks(losses, counts=True)

    def _infer(self, pieces: list[_Piece], predict: Predictor) -> list[Any]:
        model = self.model

        def forward(stage: int, number: int, received: Tensor | None) -> Any:
            return self._run(lambda piece: predict(dict(piece.inputs)), pieces[number], stage, received, seed=number)

        with torch.no_grad():
            if model.pipeline is None:
                results = [forward(0, number, None) for number in range(len(pieces))]
            else:
                results = map_tensors(Tensor.cpu, model.pipeline.infer(forward, [*map(self._boundary, pieces)]))
                results = model.mesh.pp.broadcast_object(results, source=model.pipeline.ranks[-1])
        if model.fsdp:
            model.fsdp.reshard()
        return map_tensors(lambda tensor: tensor.to(model.mesh.device), results)

    def _run(
        self, function: Callable[[_Piece], Any], piece: _Piece, stage: int, received: Tensor | None, seed: int
    ) -> Any:
        model, mesh = self.model, self._mesh

        def whole_model() -> Any:
            with watching_the_loss(model) if self._custom_loss else nullcontext():
                return function(piece)

        def one_stage() -> Any:
            return (
                model.stages.run(stage, whole_model, self._boundary(piece), received) if model.stages else whole_model()
            )

        # Tensor-parallel ranks share a stream: their styles part it where activations differ.
        return model.run(one_stage, mix(seed, stage, mesh.data.rank, mesh.cp.rank), piece.whole)

    def _boundary(self, piece: _Piece) -> torch.Size:
        """The shape of the activation that passes between stages."""
        model = self.model
        rows, length = tokens_of(piece.whole or piece.inputs).shape[:2]
        if model.context:
            length = padded_length(length, self._mesh.cp.size) // self._mesh.cp.size
        if model.sequence:
            length = model.sequence.shard_length(length)
        return torch.Size([rows, length, model.module.config.hidden_size])

    def _weighted(self, loss: Tensor, piece: _Piece, total: Size) -> tuple[Tensor, Tensor]:
        """The piece's term of the global loss: to differentiate, and to report."""
        if isinstance(loss, ItemCount):
            weight = float(piece.size.rows > 0)
        else:
            weight = piece.size.weight(total, self._reduction or Reduction.MEAN_OF_LABELS)
            self._guessed |= self._reduction is None and piece.size != total
        if piece.whole is None:  # Then each context-parallel rank has computed the same loss.
            weight /= self._mesh.cp.size
        weighted = loss.as_subclass(Tensor) * weight
        return weighted, weighted.detach().float().reshape(()) if weight else weighted.new_zeros(
            (), dtype=torch.float32
        )

    def _sum_over_ranks(self, losses: list[Tensor], *, counts: bool) -> Tensor:
        """The global loss. On the way, ranks learn of each other's faults and guesses."""
        mesh, fault, self.model.fault = self._mesh, self.model.fault, None
        report = torch.tensor([0, fault is not None, self._guessed], dtype=torch.float32, device=mesh.device)
        if losses and counts and mesh.tp.rank == 0:
            report[0] = torch.stack(losses).sum()
        _, faults, guesses = mesh.world.sum_(report).tolist()
        self._guessed = guesses > 0
        if faults:
            self.model.module.zero_grad()
            raise ValueError(next(filter(None, mesh.world.gather_objects(fault))))
        return report[0].clone()

    def _learn_reduction(self, pieces: list[_Piece], predict: Predictor) -> bool:
        """Once, if a guess was made, find out how the user's loss reduces. Returns whether the guess was wrong."""
        if not self._guessed:
            return False

        def loss_of(inputs: Inputs) -> float:
            return float(self._infer([_Piece(dict(inputs), None, Size())], predict)[0][0])

        fullest = max(pieces, key=lambda piece: piece.size.labels)
        modes = {module: module.training for module in self.model.module.modules()}
        self.model.module.eval()
        found = find_reduction(fullest.inputs, loss_of, shifts_labels=self._shifts_labels)
        for module, training in modes.items():
            module.training = training
        _, self._reduction = max(
            self._mesh.world.gather_objects((fullest.size.labels, found)), key=lambda entry: entry[0]
        )
        self._guessed = False
        return self._reduction is not Reduction.MEAN_OF_LABELS


def _last_position(inputs: Inputs) -> int:
    positions = inputs.get("position_ids")
    return tokens_of(inputs).shape[1] - 1 if positions is None else int(positions.max())
