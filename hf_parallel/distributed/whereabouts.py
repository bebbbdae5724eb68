"""What a rank is doing, as another of its threads can tell, and what the answers of all ranks say about a stall.

It reads counts that torch keeps anyway, so a collective costs no more than it did.
"""

import json
import linecache
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d

from hf_parallel.utils.frames import Stack, module_of, place_of

_COMMUNICATING = ("torch.distributed.", "hf_parallel.distributed.")
_WAITING = re.compile(r"\.wait\(|wait_tensor")
_MOST_LINES, _MOST_RANGES = 8, 8


class Answer(NamedTuple):
    place: str = ""
    is_blocked: bool = False  # Its main thread is in a call that waits for other ranks.
    has_pending: bool = False  # It has begun one that has not ended. Under NCCL the thread goes on, to block anywhere.
    has_exited: bool = False

    @property
    def waits(self) -> bool:
        return self.is_blocked or self.has_pending


def answer() -> Answer:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = list(traceback.walk_stack(frame))[::-1] if frame else []
    return Answer(place_of(stack), is_communicating(stack), _has_pending())


def begun() -> list[Any]:
    """It changes whenever this rank begins a call. Gloo's count has sends and receives, and NCCL's recorder has."""
    counts: list[Any] = [status.get("last_enqueued_collective") for status in _statuses("_dump_nccl_trace_json")]
    for group in list(distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # Some backends do not count.
            counts.append(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return counts


def is_communicating(stack: Stack) -> bool:
    """A wait that is written in Python, as for a lock or a process, would have a frame of its own."""
    for frame, line in reversed(stack):
        if module_of(frame) != "torch._ops":
            source = linecache.getline(frame.f_code.co_filename, line)
            return module_of(frame).startswith(_COMMUNICATING) or bool(_WAITING.search(source))
    return False


def diagnosis(answers: Mapping[int, Answer | None], hosts: Mapping[int, str]) -> str:
    """Ranks wait for each other in chains, so those to blame are the ones that wait for nobody."""
    absent = {rank: _state(each) for rank, each in answers.items() if each is None or not each.waits}
    waiting = {rank: f"at {each.place}" for rank, each in answers.items() if each and rank not in absent}
    if not absent:
        title = "Every rank waits for another. They have made different calls, or the network has failed:"
        return "\n".join([title, *_lines(waiting, hosts)])
    waited = ["Waiting:", *_lines(waiting, hosts)] if waiting else []
    return "\n".join([*waited, "Did not arrive:", *_lines(absent, hosts)])


def _state(answer: Answer | None) -> str:
    if answer is None:
        return "does not answer: it is dead, stopped, cut off, or in a call that holds the GIL"
    return "has exited" if answer.has_exited else f"busy at {answer.place}"


def _lines(states: Mapping[int, str], hosts: Mapping[int, str]) -> list[str]:
    """The rarest state comes first, as it is the likeliest cause."""
    alike = defaultdict(list)
    for rank, state in sorted(states.items()):
        alike[state].append(rank)
    lines = []
    for state, ranks in sorted(alike.items(), key=lambda entry: len(entry[1])):
        names = _some(dict.fromkeys(hosts.get(rank, "an unknown host") for rank in ranks), _MOST_RANGES)
        lines.append(f"  rank{'s' * (len(ranks) > 1)} {_some(_ranges(ranks), _MOST_RANGES)} on {names}: {state}")
    return lines[:_MOST_LINES] + [f"  and others, in {len(lines) - _MOST_LINES} places"] * (len(lines) > _MOST_LINES)


def _ranges(ranks: list[int]) -> list[str]:
    members = set(ranks)
    starts, ends = ([rank for rank in ranks if rank + step not in members] for step in (-1, 1))
    return [f"{start}" if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]


def _some(names: Iterable[str], most: int) -> str:
    names = list(names)
    return ", ".join(names[:most] + ["..."] * (len(names) > most))


def _has_pending() -> bool:
    """NCCL's list of calls is not read, as that asks the GPU. Gloo's is, as its two workers may end in either order."""
    if any(map(_is_behind, _statuses("_dump_nccl_trace_json"))):
        return True
    if not any(map(_is_behind, _statuses("_dump_fr_trace_json"))):
        return False
    return not all(call.get("retired") for call in _recorded("_dump_fr_trace_json", with_calls=True).get("entries", ()))


def _is_behind(status: Mapping[str, str]) -> bool:
    return status.get("last_enqueued_collective") != status.get("last_completed_collective")


def _statuses(recorder: str) -> list[dict[str, str]]:
    return list((_recorded(recorder, with_calls=False).get("pg_status") or {}).values())


def _recorded(recorder: str, *, with_calls: bool) -> dict[str, Any]:
    """By torch's flight recorder. NCCL has its own, in the builds that have NCCL."""
    dump = getattr(torch._C._distributed_c10d, recorder, None)
    return json.loads(dump(with_calls, False)) if dump else {}
