"""Which cases of a test that is marked `sampled` run in `make test`. `make sweep` runs the others.

A test keeps every axis that it has a case for, and sequence parallelism and Ulysses. `sampled("name")` also keeps every
value of the parameter `name`. With `every_axis=False`, which is for a variant of what another test shows on every axis,
two cases stay. Cases on few ranks come first, then those whose other values have run least.
"""

import math
import re
from collections import Counter

_AXIS = re.compile(r"(?:^|,)(tp|cp|pp|dp_shard|dp_replicate|ep)(?:_size)?(?:=(\d+))?(?=,|$)")
_VARIANT = re.compile("sequence_parallel=true|ulysses")
_FEWEST = 2


def select(cases, names=(), every_axis=True):
    """The indices of the cases to keep. A case maps parameters to values."""
    values = [{(name, v if isinstance(v, str | int) else id(v)) for name, v in case.items()} for case in cases]
    axes = [_axes(case) if every_axis else set() for case in cases]
    musts = [of_case | {v for v in own if v[0] in names} for of_case, own in zip(axes, values, strict=True)]
    missing, runs, kept = set().union(*musts), Counter(), []

    def merit(index):
        ranks = _ranks(cases[index])
        return len(musts[index] & missing) / ranks, -ranks, -sum(runs[value] for value in values[index])

    while missing or len(kept) < min(_FEWEST, len(cases)):
        kept.append(best := max((index for index in range(len(cases)) if index not in kept), key=merit))
        missing -= musts[best]
        runs.update(values[best])
    return kept


def _texts(case):
    return [value for value in case.values() if isinstance(value, str)]


def _degrees(text):
    return {axis: int(degree or 2) for axis, degree in _AXIS.findall(text) if degree != "1"}


def _axes(case):
    return {axis for text in _texts(case) for axis in (*_degrees(text), *_VARIANT.findall(text))}


def _size(degrees):
    return (
        math.prod(degree for axis, degree in degrees.items() if axis != "ep")
        if len(degrees) > 1
        else max(degrees.values())
    )


def _ranks(case):
    return max(case.get("size", 2), sum(_size(degrees) for degrees in map(_degrees, _texts(case)) if degrees))
