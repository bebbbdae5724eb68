"""The shape of the package: its imports, and the private names of other libraries that it leans on."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.distributed.pipelining import PipelineStage

import hf_parallel
from hf_parallel.integrations.accelerate.accelerator import DataParallelAccelerator
from hf_parallel.integrations.overrides import OVERRIDES
from hf_parallel.modeling.router_logits import is_recording_hook, recorded_router_logits
from hf_parallel.pipeline_parallel.schedules import _Stage
from hf_parallel.weights import from_config
from tests.support import models

PACKAGE = Path(hf_parallel.__file__).parent
# A part may import from those on later lines.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"integrations.trainer", "init"},
    {"integrations.trl"},
    {"integrations.overrides", "plugin"},
    {"integrations.accelerate"},
    {"integrations.prepare"},
    {"verify", "estimator"},
    {"engine", "checkpoint"},
    {"parallelize"},
    {"plans"},
    {"tensor_parallel", "context_parallel", "pipeline_parallel", "data_parallel"},
    {"weights", "ops"},
    {"config"},
    {"distributed"},
    {"modeling"},
    {"utils"},
]


def _part(module):
    names = module.split(".")[1:]
    return ".".join(names[: 2 if names[0] == "integrations" else 1])


def test_imports_point_one_way():
    depth = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "integrations" / "__init__.py"}:
        part = _part(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_parallel"):
                for imported in {_part(f"{node.module}.{alias.name}") for alias in node.names}:
                    assert imported == part or depth[imported] > depth[part], f"{path} imports {imported}"


def test_importing_patches_nothing():
    script = """
import transformers, accelerate
owners = [transformers.Trainer, transformers.TrainingArguments, accelerate.Accelerator]
def look(): return [dict(vars(owner)) for owner in owners], list(transformers.AttentionInterface())
before = look()
from hf_parallel import *
assert look() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def _methods_calling_super(kind):
    for node in ast.walk(ast.parse(Path(sys.modules[kind.__module__].__file__).read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()":
            yield node.attr


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (DataParallelAccelerator, Accelerator),
        (_Stage, PipelineStage),
    ],
    ids=lambda kind: kind.__name__,
)
def test_every_method_that_we_override_still_exists(ours, theirs):
    """If one moved, our override would never be called, and nothing else would say so."""
    overridden = set(_methods_calling_super(ours))
    assert overridden
    assert not {name for name in overridden if not hasattr(theirs, name)}


def test_every_method_of_the_trainer_that_we_replace_takes_the_same_arguments():
    assert hf_parallel.Trainer and len(OVERRIDES) > 20
    for name, function in OVERRIDES.items():
        theirs = list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:]
        ours = list(inspect.signature(function).parameters.values())[2:]
        named = [parameter.name for parameter in ours if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        assert named == theirs[: len(named)], name


def test_transformers_still_initialises_through_its_table_of_functions():
    assert {"normal_", "trunc_normal_", "zeros_"} <= from_config._FILLS.keys()


def test_transformers_still_records_router_logits_where_we_look():
    model, seen = models.tiny_model("mixtral", output_router_logits=True), []
    model.model.norm.register_forward_hook(lambda *_: seen.extend(recorded_router_logits()))
    assert len(model(torch.ones(1, 3, dtype=torch.long)).router_logits) == len(seen) == 4
    assert all(map(is_recording_hook, model.model.layers[0].mlp.gate._forward_hooks.values()))
