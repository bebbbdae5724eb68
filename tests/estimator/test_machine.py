"""What the planner finds out about the machine that it runs on."""

import pytest

from hf_parallel.estimator.machine import cgroup_limit, kind_named


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("0::/outside/the/container", {"memory.max": "4096"}),
        (
            "3:cpu:/other\n2:memory:/job",
            {"memory/job/memory.limit_in_bytes": "4096", "memory/memory.limit_in_bytes": "9999"},
        ),
    ],
)
def test_a_control_group_limits_memory(tmp_path, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_limit(tmp_path, tmp_path / "membership") == 4096


def test_a_gpu_is_known_by_its_product_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "NVIDIA L40S", "Unheard-of"]
    assert [kind_named(name).name for name in names] == ["h100", "a100", "l4", "l40s", "a100"]
