"""What a user reads when ranks fail, without the seconds that a launcher and its ranks take to import torch."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure


class Ending(NamedTuple):
    printed: str  # by the ranks
    report: str  # the launcher's

    @property
    def last(self):
        return root_cause(self.report)

    def count(self, text):
        return self.printed.count(text) + self.report.count(text)


def root_cause(output):
    """The message with which a launcher's output ends."""
    assert output.rstrip().endswith("====") and "Root Cause" in output, output
    return output.rpartition("Root Cause")[2].partition("traceback : ")[2].rstrip("=\n")


def ending(pool, size, function, *args):
    """The ranks get error files as from torchrun, and torch's own code makes the report from those."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank), "error.json") for rank in range(size)]
        for file in files:
            file.parent.mkdir()
        (output := Path(folder, "output")).touch()
        codes = pool.exit_codes(size, _as_a_worker, files, output, function, args)
        failures = {rank: ProcessFailure(rank, 0, code, str(files[rank])) for rank, code in enumerate(codes) if code}
        end = Ending(output.read_text(), str(ChildFailedError("script", failures)) if failures else "")
    print(*end)  # for a test that fails
    return end


def _as_a_worker(files, output, function, args):
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(files[int(os.environ["RANK"])])
    os.environ["LOCAL_WORLD_SIZE"] = str(len(files))
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    function(*args)
