"""An Accelerator as TRL's code is to see it for a while."""

from typing import Any


class AcceleratorView:
    def __init__(self, accelerator: Any, **changes: Any) -> None:
        vars(self).update(changes, _accelerator=accelerator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
