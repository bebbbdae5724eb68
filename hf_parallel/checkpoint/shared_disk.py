"""Which ranks find the same folder under one path."""

import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from hf_parallel.distributed.mesh import Axis

_CACHE_SECONDS = 15  # A network file system may go on saying for a while that a new file is not there.


def host() -> tuple[str, str]:
    """Ranks with the same one share a page cache. Containers may have one name, but then not one launcher."""
    return socket.gethostname(), os.environ.get("GROUP_RANK", "")


def ranks_sharing(folder: Path, world: Axis, source: int = 0, *, patient: bool = False) -> list[int]:
    """All ranks call this. Those that may write in what is `folder` for the rank `source`, which must exist."""
    tokens, hosts = zip(*world.all_gather_object((uuid.uuid4().hex, host())), strict=True)
    token = folder / f".shared-{tokens[source]}"
    with world.failing_together():
        if world.rank == source:
            token.touch()
    deadline = time.monotonic() + (_CACHE_SECONDS if patient and host() != hosts[source] else 0)
    while not (is_shared := _finds(token)) and time.monotonic() < deadline:
        time.sleep(0.5)
    found = world.all_gather_object(is_shared or world.rank == source)
    if world.rank == source:
        token.unlink()
    return [rank for rank, is_shared in enumerate(found) if is_shared]


def why_not_shared(folder: Path, world: Axis) -> str | None:
    """All ranks call this."""
    world.on_first_rank(lambda: folder.mkdir(parents=True, exist_ok=True))
    sharing, hosts = ranks_sharing(folder, world, patient=True), world.all_gather_object(host()[0])
    if apart := [rank for rank in range(world.size) if rank not in sharing]:
        more = f", nor can {len(apart) - 1} more" if len(apart) > 1 else ""
        return (
            f"Rank {apart[0]} on {hosts[apart[0]]} cannot write in the folder that is {folder} for rank 0 on "
            f"{hosts[0]}{more}."
        )
    return None


def _finds(token: Path) -> bool:
    with suppress(OSError):
        return token in token.parent.iterdir() and os.access(token.parent, os.W_OK)  # Listing refreshes NFS's cache.
    return False
