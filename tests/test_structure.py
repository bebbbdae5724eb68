"""The shape of the package: imports point one way, and patch nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import hf_parallel

PACKAGE = Path(hf_parallel.__file__).parent
# A part may import from those on later lines.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"check"},
    {"integrations.trainer", "init"},
    {"integrations.trl"},
    {"integrations.overrides", "plugin"},
    {"integrations.accelerate"},
    {"integrations.prepare", "integrations.summary"},
    {"verify", "estimator"},
    {"engine", "checkpoint"},
    {"parallelize"},
    {"plans"},
    {"tensor_parallel", "context_parallel", "pipeline_parallel", "expert_parallel", "data_parallel"},
    {"quantization"},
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


@pytest.mark.sweep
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
