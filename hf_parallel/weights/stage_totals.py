"""Noticing a figure over `model.parameters()`, which on a pipeline stage would miss the other stages.

Its sign is that numbers from two parameters meet. A number that is used only with its own parameter, as to clip that
alone, is right on any stage.
"""

from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from torch import Tensor

_JOINING = {"stack", "cat", "concat", "tensor"}
_UNFOLLOWED = {"__float__", "__int__", "tolist", "numpy", "__array__", "__reduce_ex__", "__format__"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_MOST_ALIVE = 2  # A loop's variable holds the last parameter's number while the next one's is made.


class StageTotals:
    """For one call of a script's code. `refuse` takes the names of two parameters."""

    def __init__(self, refuse: Callable[[str, str], NoReturn]) -> None:
        self._refuse = refuse
        self._unfollowed: list[str] = []  # whose values Python has got in a form that cannot be followed
        self._followed: list[str] = []
        self._alive = WeakValueDictionary[int, _Figure]()

    def check(self, operation: str, names: list[str], tensors: list[Tensor], *, in_place: bool) -> None:
        """Before an operation on `tensors`, which derive from the parameters `names`."""
        if operation in _UNFOLLOWED and tensors[0].is_floating_point():
            self.meet(*self._unfollowed, *names)
            self._unfollowed = names[:1]
        elif operation in _JOINING or all(tensor.numel() <= 1 for tensor in tensors):
            self.meet(*names)
        if in_place and len(set(self._followed)) > 1 and names[0] in self._followed:
            self.meet(names[0], self._followed[-1])  # It came back with a total, made by a function such as `fsum`.

    def follow(self, name: str, number: float) -> float:
        """What `item` is to return."""
        self._followed.append(name)
        return self.figure(name, number)

    def figure(self, name: str, number: float) -> float:
        figure = _Figure(number)
        figure.name, figure.totals = name, self
        self._alive[id(figure)] = figure
        if len(names := [*dict.fromkeys(each.name for each in self._alive.values())]) > _MOST_ALIVE:
            self.meet(*names)
        return figure

    def meet(self, *names: str) -> None:
        if len(distinct := list(dict.fromkeys(names))) > 1:
            self._refuse(*distinct[:2])


class _Figure(float):
    name: str
    totals: StageTotals

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)


def _followed(method: str) -> Callable[..., Any]:
    def apply(figure: _Figure, *others: Any) -> Any:
        figure.totals.meet(*(each.name for each in (figure, *others) if isinstance(each, _Figure)))
        result = getattr(float, method)(figure, *others)
        return figure.totals.figure(figure.name, result) if isinstance(result, float) else result

    return apply


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "lt", "le", "gt", "ge", "neg", "abs"):
    setattr(_Figure, f"__{_name}__", _followed(f"__{_name}__"))
