"""Blocks of tensors in and out of `torch.distributed.checkpoint`, and a reader that runs no code from the files."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hf_parallel.checkpoint.manifest import DamagedCheckpoint
from hf_parallel.checkpoint.writes import Writes
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Block, Box, box_shape, index, slabs, whole

# For each key: the shape of the whole tensor, and this rank's blocks of it.
Entries = Mapping[str, tuple[torch.Size, Sequence[Block]]]
_COPY_AHEAD_BYTES = 2**25
_METADATA = "torch.distributed.checkpoint.metadata"
_METADATA_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata", "TensorStorageMetadata")
_ALLOWED_IN_METADATA = {
    *((_METADATA, name) for name in (*_METADATA_CLASSES, "TensorProperties", "_MEM_FORMAT_ENCODING")),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
}


def save(entries: Entries, folder: Path, writes: Writes) -> None:
    """All ranks call this. Each writes the blocks of which it is the primary holder."""
    writes.run(partial(_write, _Saver(entries, writes.keep), folder))


def _write(planner: "_Saver", folder: Path, world: Axis) -> None:
    """The ranks' lists of what they wrote meet on the disk, since a thread has no process group to send them by."""
    writers = [rank for rank, has_blocks in enumerate(world.all_gather_object(bool(planner.items))) if has_blocks]
    with world.failing_together():
        if planner.items:  # A mere replica needs no access to the disk.
            _write_blocks(planner, folder, world.rank)
    world.on_first_rank(_merge_metadata, folder, writers)


def _write_blocks(planner: "_Saver", folder: Path, rank: int) -> None:
    # Copying ahead would use the current GPU even with nothing to copy, and in a new thread that is the first.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=_COPY_AHEAD_BYTES * planner.is_on_device)
    writer.set_up_storage_writer(True, rank=rank, use_collectives=False)
    (plan,), metadata = planner.create_global_plan([writer.prepare_local_plan(SavePlan(planner.items))])
    try:
        writer.finish(metadata, [writer.write_data(plan, planner).wait()])
    except RuntimeError as error:  # `torch.save` hides a full disk behind its failure to end the archive.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _merge_metadata(folder: Path, writers: list[int]) -> None:
    paths = {rank: folder / f"__{rank}.metadata" for rank in writers}
    if absent := [rank for rank, path in paths.items() if not path.exists()]:
        raise ValueError(f"What rank {absent[0]} wrote is not in {folder}. All ranks must save to one file system.")
    merged, *others = map(_read_metadata, paths.values())
    for part in others:
        merged.storage_data.update(part.storage_data)
        for key, tensor in part.state_dict_metadata.items():
            if merged.state_dict_metadata.setdefault(key, tensor) is not tensor:
                merged.state_dict_metadata[key].chunks += tensor.chunks
    for key, tensor in merged.state_dict_metadata.items():
        assert sum(chunk.sizes.numel() for chunk in tensor.chunks) == tensor.size.numel(), f"{key} is not whole."
    (folder / ".metadata").write_bytes(pickle.dumps(merged))
    for path in paths.values():
        path.unlink()


def _read_metadata(path: Path) -> Any:
    with path.open("rb") as stream:
        return _MetadataUnpickler(stream).load()


class Reader(dcp.FileSystemReader):
    """Each rank reads on its own, so any layout can read what any other wrote."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / ".metadata"
        try:
            self._metadata = _read_metadata(path)
            files = {info.relative_path for info in self._metadata.storage_data.values()}
            self.tensors = {key: (t.size, t.properties.dtype) for key, t in self._metadata.state_dict_metadata.items()}
        except Exception as error:  # Unpickling bad bytes can raise anything.
            raise DamagedCheckpoint(f"Cannot read {path}: {error}") from None
        for file in files:
            if Path(file).name != file or not (folder / file).is_file():
                raise DamagedCheckpoint(f"{path} refers to {file}, which is not a file in its folder.")
        self.set_up_storage_reader(self._metadata, True)

    def load(self, entries: Entries) -> None:
        """One file at a time, to know which is damaged."""
        planner, by_file = _Loader(entries), defaultdict(list)
        for item in planner.read_items(self._metadata):
            by_file[self.storage_data[item.storage_index].relative_path].append(item)
        for file, items in by_file.items():
            try:
                self.read_data(LoadPlan(items), planner).wait()
            except (RuntimeError, EOFError, pickle.UnpicklingError):
                path = Path(self.path, file)
                raise DamagedCheckpoint(f"{path} is damaged. Restore it, or use another checkpoint.") from None

    def whole(self, key: str) -> Tensor:
        shape, dtype = self.tensors[key]
        values = torch.empty(shape, dtype=dtype, device="cpu")
        self.load({key: (shape, [Block(whole(shape), values, copies=1, primary=True)])})
        return values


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
    def __init__(self, entries: Entries, keep: Callable[[Tensor], Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.items: list[WriteItem] = []
        self._values: dict[tuple[str, torch.Size], Tensor] = {}
        for key, (shape, blocks) in entries.items():
            # In slabs, because a reader loads all of each chunk that it needs a part of.
            for block, box in [(mine, slab) for mine in blocks if mine.primary for slab in slabs(mine.box)]:
                data = TensorWriteData(_chunk(box), TensorProperties(dtype=block.values.dtype), shape)
                place = MetadataIndex(key, data.chunk.offsets)
                self.items.append(WriteItem(place, WriteItemType.SHARD, tensor_data=data))
                self._values[key, data.chunk.offsets] = keep(block.values[index(box, block.box)])
        self.is_on_device = any(not values.is_cpu for values in self._values.values())

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        assert write_item.index.offset is not None
        values = self._values[write_item.index.fqn, write_item.index.offset]
        # The writer copies views of a larger storage, and keeps the copies. DLPack makes one a storage of its own.
        return torch.from_dlpack(values) if values.is_cpu and values.is_contiguous() else values


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, entries: Entries) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._entries = entries

    def read_items(self, metadata: dcp.Metadata) -> list[ReadItem]:
        stored: Any = metadata.state_dict_metadata
        chunks = {key: [_chunk(block.box) for block in blocks] for key, (_, blocks) in self._entries.items()}
        items = (create_read_items_for_chunk_list(key, stored[key], chunks[key]) for key in chunks)
        return [*chain.from_iterable(items)]

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        assert read_item.dest_index.index is not None
        block = self._entries[read_item.dest_index.fqn][1][read_item.dest_index.index]
        return self.transform_tensor(read_item, block.values)
