"""What torch's launcher tells its workers about `--max_restarts`."""

import os


def max_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))


def restart_count() -> int:
    """Each node's launcher keeps its own."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
