"""Blocks of tensors in and out of `torch.distributed.checkpoint`, and a reader that runs no code from the files."""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Block, Box, box_shape, index, slabs

# For each key: the shape of the whole tensor, and this rank's blocks of it.
Entries = Mapping[str, tuple[torch.Size, Sequence[Block]]]
_METADATA = "torch.distributed.checkpoint.metadata"
_METADATA_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata", "TensorStorageMetadata")
_ALLOWED_IN_METADATA = {
    *((_METADATA, name) for name in (*_METADATA_CLASSES, "TensorProperties", "_MEM_FORMAT_ENCODING")),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
}


def save(entries: Entries, folder: Path, world: Axis) -> None:
    """All ranks call this. Each writes the blocks of which it is the primary holder."""
    writer, planner = dcp.FileSystemWriter(folder), _Saver(entries)
    with _plain_errors():
        dcp.save({}, storage_writer=writer, planner=planner, process_group=world.group, no_dist=world.size == 1)
    world.on_first_rank(Reader, folder)  # It finds now, and not when the run resumes, that a rank used another disk.


class Reader(dcp.FileSystemReader):
    """Each rank reads on its own, so any layout can read what any other wrote."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / ".metadata"
        try:
            with path.open("rb") as stream:
                self._metadata = _MetadataUnpickler(stream).load()
            files = {info.relative_path for info in self._metadata.storage_data.values()}
            self.tensors = {key: (t.size, t.properties.dtype) for key, t in self._metadata.state_dict_metadata.items()}
        except Exception as error:  # Unpickling bad bytes can raise anything.
            raise ValueError(f"Cannot read {path}: {error}") from None
        for file in files:
            if Path(file).name != file or not (folder / file).is_file():
                raise ValueError(
                    f"{path} refers to {file}, which is not a file in its folder. "
                    "All ranks must save to one file system."
                )

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: dcp.LoadPlanner) -> Any:
        """One file at a time, to know which is damaged."""
        by_file = defaultdict(list)
        for item in plan.items:
            by_file[self.storage_data[item.storage_index].relative_path].append(item)
        for file, items in by_file.items():
            try:
                super().read_data(LoadPlan(items), planner).wait()
            except (RuntimeError, EOFError, pickle.UnpicklingError):
                path = Path(self.path, file)
                raise ValueError(f"{path} is damaged. Restore it, or use another checkpoint.") from None
        return super().read_data(LoadPlan([]), planner)

    def load(self, entries: Entries) -> None:
        with _plain_errors():
            dcp.load({}, storage_reader=self, planner=_Loader(entries), no_dist=True)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return PurePosixPath  # It can touch no file.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in _ALLOWED_IN_METADATA:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not checkpoint metadata and could run code.")


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(span.start for span in box), box_shape(box))


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, entries: Entries) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items: list[WriteItem] = []
        self._values: dict[tuple[str, torch.Size], Tensor] = {}
        for key, (shape, blocks) in entries.items():
            # In slabs, because a reader loads all of each chunk that it needs a part of.
            for block, box in [(mine, slab) for mine in blocks if mine.primary for slab in slabs(mine.box)]:
                data = TensorWriteData(_chunk(box), TensorProperties(dtype=block.values.dtype), shape)
                place = MetadataIndex(key, data.chunk.offsets)
                self._items.append(WriteItem(place, WriteItemType.SHARD, tensor_data=data))
                self._values[key, data.chunk.offsets] = block.values[index(box, block.box)]

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan(self._items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        assert write_item.index.offset is not None
        values = self._values[write_item.index.fqn, write_item.index.offset]
        # The writer copies views of a larger storage, and keeps the copies. DLPack makes one a storage of its own.
        return torch.from_dlpack(values) if values.is_cpu and values.is_contiguous() else values


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, entries: Entries) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._entries = entries

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        stored: Any = self.metadata.state_dict_metadata
        chunks = {key: [_chunk(block.box) for block in blocks] for key, (_, blocks) in self._entries.items()}
        items = (create_read_items_for_chunk_list(key, stored[key], chunks[key]) for key in chunks)
        return LoadPlan([*chain.from_iterable(items)])

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        assert read_item.dest_index.index is not None
        block = self._entries[read_item.dest_index.fqn][1][read_item.dest_index.index]
        return self.transform_tensor(read_item, block.values)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first cause, and not the wrapper that `except Exception` would miss."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None
