"""What activation checkpointing and `mlp_tiles` spare a stage in memory, and what they make it compute again."""

from dataclasses import dataclass
from functools import cached_property

from hf_parallel.estimator.block_profile import Part, total
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.mixers import Attending
from hf_parallel.estimator.stages import Stage

_OF_EACH_TILE = ("casts", "recasts", "operations", "hops", "all_to_alls")  # Their counts do not go by tokens.


@dataclass(frozen=True)
class Recomputation:
    """Counts are for one row, as those of a `Part` are. A stage's blocks are taken to be alike."""

    stage: Stage
    job: Job
    tiles: int
    keeps_attention: bool
    itemsize: int

    @cached_property
    def checkpointed(self) -> float:
        """The fraction of the blocks."""
        places = self.stage.places if self.job.recomputes else ()
        return sum(place % self.job.every_n_layers == 0 for place in places) / max(len(places), 1)

    @property
    def attentions_again(self) -> float:
        return 0 if self.keeps_attention else self.checkpointed

    @cached_property
    def once(self) -> Part:
        """The blocks' forward pass."""
        return total([self.stage.blocks, self._of_further_tiles])

    @cached_property
    def again(self) -> Part:
        """What of that the backward pass repeats. Inside a checkpoint, tiles are not recomputed a second time."""
        blocks, mlps = self.once, total([self.stage.mlps, self._of_further_tiles])
        blocks = blocks._replace(forward=blocks.forward - blocks.attention * self.keeps_attention)
        return total([_scaled(blocks, self.checkpointed), _scaled(mlps, (1 - self.checkpointed) * (self.tiles > 1))])

    @property
    def repeats(self) -> float:
        """The fraction of the forward pass that runs again."""
        return self.again.forward / (self.stage.blocks.forward or 1)

    @property
    def offloaded(self) -> float:
        return self.checkpointed * self.stage.blocks.output * self.job.offloads

    @cached_property
    def kept(self) -> float:
        """From the forward pass to the backward pass."""
        blocks, mlps = self.stage.blocks, self.stage.mlps
        plain = blocks.kept - (max(mlps.kept - blocks.output, 0) if self.tiles > 1 else 0)
        checkpoints = blocks.output + self._attended * self.keeps_attention
        return (1 - self.checkpointed) * plain + self.checkpointed * checkpoints - self.offloaded

    @cached_property
    def working(self) -> float:
        """What the backward pass has recomputed at one time: a block, with only one tile of its MLP."""
        block, mlp = (part.kept + part.remade for part in (self.stage.largest, self.stage.largest_mlp))
        if self.checkpointed:
            return block - mlp + mlp / self.tiles
        return mlp / self.tiles if self.tiles > 1 else 0

    @property
    def widest(self) -> float:
        """Beside a tile, that is a norm's copy of the hidden states in fp32."""
        block = self.stage.largest
        widest = min(block.widest, max(block.widest / self.tiles, 2 * block.output))
        return max(widest, block.scores / 2)  # In a short row the scores are never the widest tensor.

    @cached_property
    def _of_further_tiles(self) -> Part:
        return Part(**{name: (self.tiles - 1) * getattr(self.stage.mlps, name) for name in _OF_EACH_TILE})

    @property
    def _attended(self) -> float:
        """Attention's outputs, and their log-sum-exp in fp32."""
        attentions = ((each.heads, calls) for each, calls in self.stage.mixings.items() if isinstance(each, Attending))
        return self.job.seq_len * sum(n * heads.queries * (heads.size * self.itemsize + 4) for heads, n in attentions)


def _scaled(part: Part, factor: float) -> Part:
    return Part(*(factor * count for count in part))
