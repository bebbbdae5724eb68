"""The inventory of other libraries' internals is complete, and each entry is still where we look for it."""

import inspect
import platform
import re
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet

import hf_parallel
from tests.internals import inventory
from tests.internals.scan import Source, is_private


def _entries(*tables):
    return [entry for table in tables for entries in table.values() for entry in entries]


def _is_installed(library, releases):
    installed = platform.python_version() if library == "python" else version(library)
    return SpecifierSet(releases).contains(installed, prereleases=True)


def _parts(entry):
    return entry.partition("(")[0].split(".")


OTHER = inventory.PRIVATE_NAMES_OF_OTHER_RELEASES
PRIVATE = _entries(inventory.PRIVATE_TRAINER_OVERRIDES, inventory.PRIVATE_NAMES)
PATCHED = _entries(inventory.PATCHED)
HERE = [*PRIVATE, *PATCHED, *_entries(*(table for release, table in OTHER.items() if _is_installed(*release)))]
WITH_NCCL = _entries(inventory.PRIVATE_NAMES_WITH_NCCL)
HERE += WITH_NCCL if torch.distributed.is_nccl_available() else []


@pytest.fixture(scope="module")
def source():
    return Source(Path(hf_parallel.__file__).parent)


def _resolve(parts):
    if len(parts) > 2 and (module := sys.modules.get(".".join(parts[:-1]))):  # A function may hide its module's name.
        parts = [module.__name__, parts[-1]]
    found = import_module(parts[0])
    for name in parts[1:]:
        found = getattr(found, name) if hasattr(found, name) else import_module(f"{found.__name__}.{name}")
    return found


def _is_set_on_instances(kind, name):
    modules = {sys.modules[base.__module__] for base in kind.__mro__ if base.__module__ not in ("builtins", "torch._C")}
    assignment = re.compile(rf"\.{name}(: .+)? = |__setattr__\(\"{name}\"|^    {name}: ", re.MULTILINE)
    return any(assignment.search(inspect.getsource(module)) for module in modules)


def parameters_of(function):
    if hasattr(function, "overloads"):  # one of torch's operators
        return [argument.name for argument in function.default._schema.arguments]
    return [name for name in inspect.signature(function).parameters if name != "self"]


def check(entry):
    *owner, name = parts = _parts(entry)
    if inspect.isclass(kind := _resolve(owner)) and not hasattr(kind, name):
        assert "(" not in entry and _is_set_on_instances(kind, name), f"{kind} has no {name}"
        return
    found = _resolve(parts)
    if "(" in entry and _is_installed(parts[0], f">={inventory.RELEASES[parts[0]]}"):
        assert parameters_of(found) == re.findall(r"\w+", entry.partition("(")[2])


@pytest.mark.parametrize("entry", HERE, ids=lambda entry: ".".join(_parts(entry)[-2:]))
def test_it_has_not_moved_or_changed(entry):
    check(entry)


@pytest.mark.parametrize(
    "entry",
    ["transformers.Trainer._gone", "transformers.Trainer._save(folder)", "torch.utils._gone", "torch.ops.aten._gone"],
)
def test_one_that_had_would_be_noticed(entry):
    with pytest.raises((AssertionError, ImportError)):
        check(entry)


def test_kernels_still_marks_its_layers():
    for module, names in inventory.SET_ON_LAYERS_BY.items():
        assert {*names} <= {*re.findall(r"\w+", inspect.getsource(import_module(module)))}


def test_every_private_name_is_listed_and_none_is_stale(source):
    """For a new one, first look for a public name that does the same."""
    entries = *PRIVATE, *WITH_NCCL, *_entries(*OTHER.values())
    listed = {part for entry in entries for part in _parts(entry) if is_private(part)}
    listed, used = listed | {*_entries(inventory.SET_ON_LAYERS_BY)}, source.private_names()
    assert not {name: used[name] for name in used.keys() - listed - inventory.OUR_OWN}
    assert not (listed | inventory.OUR_OWN) - used.keys() - {"_functions"}  # Its classes are met only as instances.


def test_every_patch_is_listed_and_none_is_stale(source):
    listed = {_parts(entry)[-1] for entry in PATCHED}
    assert not {name for name in source.patched_names() - listed if not is_private(name)}
    assert not listed - {word for text in source.texts.values() for word in re.findall(r"\w+", text)}


def test_every_tensor_subclass_and_mode_is_listed(source):
    assert source.tensor_subclasses_and_modes() == inventory.TENSOR_SUBCLASSES_AND_MODES.keys()


def test_the_scan_finds_each_way_to_use_a_private_name(tmp_path):
    (tmp_path / "module.py").write_text("""
from torch.utils._module import name

class Ours(library.Base):
    def _overridden(self):
        self._ours = self._inherited, other._attribute, getattr(other, "_string"), super()._called(), self._helper()
        return name.endswith("_suffix"), f"{name}_suffix {other._formatted}"

    def _helper(self): ...

@override
def _of_the_trainer(trainer): ...
""")
    ways = "module overridden inherited attribute string called formatted of_the_trainer"
    assert Source(tmp_path).private_names().keys() == {f"_{way}" for way in ways.split()}
