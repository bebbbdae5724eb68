"""What the planner finds out about the machine that it runs on."""

import pytest

from hf_parallel.estimator.hardware import kind_named
from hf_parallel.estimator.machine import cgroup_limit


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
    kinds = {
        "H100 80GB HBM3": "h100",
        "H100 PCIe": "h100-pcie",
        "A100-SXM4-40GB": "a100",
        "A100 80GB PCIe": "a100-pcie",
    }
    kinds |= {"L4": "l4", "L40": "l40", "L40S": "l40s", "A10G": "a10g", "GeForce RTX 4090": "rtx-4090", "B200": "b200"}
    kinds |= dict.fromkeys(["H200 NVL", "GeForce RTX 4090 Laptop GPU", "A100-SXM4-40GB MIG 1g.5gb", "T4"], "unknown")
    assert {product: kind_named(f"NVIDIA {product}").name for product in kinds} == kinds
