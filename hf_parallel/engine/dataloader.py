"""Giving each data-parallel rank its batches, so that together they read what one process would.

Batches go to the ranks in turn. One that gets none in the last round is given a `DummyBatch`, which counts for nothing:
it must still take part in the collectives.
"""

import logging
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from hf_parallel.context_parallel.collator import WHOLE
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.engine.loss_weights import rows_of
from hf_parallel.utils.host_copy import to_host
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import checksum, map_tensors

logger = logging.getLogger("hf_parallel")
_SAMPLES = "pickled_samples"


class LoadedBatch(dict[str, Any]):
    """A batch that can be collated again, together with others, if a loss needs the whole global batch."""

    collator: Callable[[Any], Any] | None = None
    samples: bytes | None = None  # pickled
    is_part = False  # of the batch that they made


class DummyBatch(LoadedBatch):
    """A batch that holds no sample of its own. The mark is its type, which survives pinning and moving."""


def marked_like(original: object, batch: Any) -> Any:
    """A script that copies a batch, as to move it to a device, makes a plain dict of it."""
    if not isinstance(original, LoadedBatch):
        return batch
    vars(marked := type(original)(batch)).update(vars(original))
    return marked


def with_collator_of(batch: object, part: dict[str, Any], *, is_all: bool) -> dict[str, Any]:
    """For some or all of a batch's rows."""
    if not isinstance(batch, LoadedBatch):
        return part
    vars(marked := LoadedBatch(part)).update(collator=batch.collator, samples=batch.samples, is_part=not is_all)
    return marked


@contextmanager
def keeping_samples(loader: Any, *, wanted: bool) -> Iterator[None]:
    """Batches that `loader` makes in the body must then go through `with_samples`."""
    is_ours = wanted and is_sharded_loader(loader)
    with temporarily(loader.collate_fn, "keeps_samples", True) if is_ours else nullcontext():
        yield


def with_samples(batch: Any, loader: Any) -> Any:
    """Only an entry survives the way from a worker to the device, and the script must not see one."""
    if not (isinstance(batch, Mapping) and _SAMPLES in batch):
        return batch
    loaded = (DummyBatch if isinstance(batch, DummyBatch) else LoadedBatch)(batch)
    loaded.collator, loaded.samples = loader.collate_fn.collator, loaded.pop(_SAMPLES)
    return loaded


def counted(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """The batch as it counts towards tokens and labels: with whole sequences, and without rows if it is a dummy."""
    if not isinstance(batch, Mapping):  # a list of prompts, which has no tokens yet
        return {}
    whole = batch.get(WHOLE, batch)
    return (
        map_tensors(lambda tensor: tensor[:0] if tensor.ndim else tensor, dict(whole))
        if isinstance(batch, DummyBatch)
        else whole
    )


def shard_loader(loader: DataLoader[Any], mesh: Mesh, rounds_per_step: int, **changes: Any) -> DataLoader[Any]:
    """This rank's view of `loader`. With `drop_last`, only whole steps of `rounds_per_step` batches are kept."""
    if isinstance(loader.sampler, DistributedSampler):
        raise ValueError("A DistributedSampler would split the data a second time. Use a plain sampler.")
    if loader.batch_sampler is None:
        raise ValueError("A DataLoader with batch_size=None cannot be distributed to ranks. Give it a batch size.")
    shared = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator")
    options = {name: getattr(loader, name) for name in (*shared, "prefetch_factor", "persistent_workers")}
    options.update(changes, collate_fn=_MarkingCollator(loader.collate_fn))
    if isinstance(loader.dataset, IterableDataset):
        stream = _StreamShard(loader.dataset, loader.batch_size, loader.drop_last, mesh.dp.size, mesh.dp.rank)
        stream.rounds = rounds_per_step if loader.drop_last else 1
        return DataLoader(stream, batch_size=loader.batch_size, **options)
    batches = _BatchSamplerShard(loader.batch_sampler, mesh, rounds_per_step)
    dataset: Any = _WithSpare(loader.dataset) if mesh.dp.size > 1 else loader.dataset
    return DataLoader(dataset, batch_sampler=batches, **options)


def samples_if_short(batch: Mapping[str, Any] | list[Any], loader: Any) -> int | None:
    """The samples in a batch that `loader` has just given, if it is not full. A collator may join them into one row."""
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(batch, list):  # Accelerate goes by the dataset, though TRL's sampler repeats each prompt.
        if not (isinstance(batches, _BatchSamplerShard) and loader.end_of_dataloader):
            return None
        return batches.my_share_of_remainder(len(loader.dataset))
    if isinstance(batch, DummyBatch) or not isinstance(batches, _BatchSamplerShard):
        return rows_of(counted(batch))
    return batches.last_size if loader.end_of_dataloader and batches.last_size != batches.batch_size else None


def is_sharded_loader(loader: object) -> bool:
    return isinstance(getattr(loader, "collate_fn", None), _MarkingCollator)


def agree_on_batches(batches: list[Any], mesh: Mesh) -> list[Any]:
    """Ranks that share a batch each load it. If randomness that no seed controls made them differ, the first wins."""
    if mesh.model_parallel.size == 1 or not all(isinstance(batch, Mapping) for batch in batches):
        return batches
    wholes = [{**batch.get(WHOLE, batch)} for batch in batches]
    if len(set(mesh.model_parallel.all_gather_object(checksum(to_host(wholes))))) == 1:
        return batches
    _warn_of_different_batches()
    mine = [(isinstance(batch, DummyBatch), whole) for batch, whole in zip(batches, wholes, strict=True)]
    firsts = mesh.model_parallel.broadcast_object(map_tensors(Tensor.cpu, mine))
    return [
        DummyBatch(whole) if is_dummy else whole for is_dummy, whole in map_tensors(lambda t: t.to(mesh.device), firsts)
    ]


@cache
def _warn_of_different_batches() -> None:
    logger.warning(
        "Ranks that share a batch loaded different ones, so all use their first rank's. "
        "If the script splits its dataset by rank, remove that: the samples of the other ranks are lost."
    )


@dataclass(frozen=True)
class _Spare:
    sample: Any


@dataclass
class _MarkingCollator:
    collator: Callable[[Any], Any]
    keeps_samples: bool = False

    def __call__(self, samples: Any) -> Any:
        if is_spare := isinstance(samples, list) and isinstance(samples[0], _Spare):
            samples = [samples[0].sample]
        pickled = None
        if self.keeps_samples and isinstance(samples, list):  # First, as a collator may change them.
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pickled = pickle.dumps(map_tensors(Tensor.clone, samples))  # A view would bring all its storage.
        batch = self.collator(samples)
        if self.keeps_samples and isinstance(batch, Mapping):
            batch = {**batch, _SAMPLES: pickled}
        if is_spare:
            return [] if isinstance(batch, list) else DummyBatch(batch)
        return batch


class _WithSpare:
    """A dataset that passes the mark of a spare index on to its sample."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if isinstance(indices[0], _Spare):
            return [_Spare(self.dataset[indices[0].sample])]
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch(indices) if fetch else [self.dataset[index] for index in indices]

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("dataset"), name)


class _BatchSamplerShard:
    def __init__(self, batches: Any, mesh: Mesh, rounds_per_step: int) -> None:
        self._batches, self._mesh, self._rounds = batches, mesh, rounds_per_step
        self.batch_size = self.last_size = getattr(batches, "batch_size", None)

    @property
    def sampler(self) -> Any:
        """Accelerate swaps in a sampler that it can seed."""
        return getattr(self._batches, "sampler", None)

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self._batches.sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        for source in (self._batches, self.sampler):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)

    def my_share_of_remainder(self, samples: int) -> int | None:
        """None if so many `samples` fill their last round."""
        size, data = self.batch_size or 1, self._mesh.dp
        remainder = 0 if getattr(self._batches, "drop_last", False) else samples % (size * data.size)
        return min(max(remainder - size * data.rank, 0), size) if remainder else None

    def __len__(self) -> int:
        ranks = self._mesh.dp.size
        if getattr(self._batches, "drop_last", False):
            return len(self._batches) // (ranks * self._rounds) * self._rounds
        return -(-len(self._batches) // ranks)

    def __iter__(self) -> Iterator[Any]:
        world, data, order = self._mesh.world, self._mesh.dp, list(self._batches)
        # A sampler may draw from a generator that the ranks have used differently.
        if len(set(world.all_gather_object(zlib.crc32(pickle.dumps(order))))) > 1:
            order = world.broadcast_object(order)
        mine = order[data.rank :: data.size][: len(self)]
        if mine and self.batch_size:
            self.last_size = len(mine[-1])
        yield from mine
        if len(mine) < len(self):
            yield [_Spare(order[0][0])]


class _StreamShard(IterableDatasetShard):
    """Every rank reads the whole stream and keeps its batches, so the order is that of one process."""

    rounds = 1

    def __len__(self) -> int:
        step = self.batch_size * self.rounds
        return super().__len__() // step * step

    def __iter__(self) -> Iterator[Any]:
        stream, size = iter(self.dataset), self.batch_size
        wanted = size * self.num_processes * self.rounds
        while samples := list(islice(stream, wanted)):
            if self.drop_last and len(samples) < wanted:
                return
            for start in range(self.process_index * size, wanted, size * self.num_processes):
                yield from samples[start : start + size] or [_Spare(samples[0])]
