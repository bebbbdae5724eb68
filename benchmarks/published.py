"""The planner's estimates beside runs that others have published. It needs no GPU, and each must be within 25%.

docs/reference/plan.md names the sources of the settings.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from results import table

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.hardware import GIB, KINDS, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.planner import Estimate, Planner
from hf_parallel.estimator.setting import Batching

MOST_ERROR = 0.25
H100 = KINDS["h100"]
# Meta's cards have 96 GB of HBM2e, at 2.4 TB/s in place of 3.35. What their lower power limit costs is not published.
METAS_H100 = replace(H100, memory=95 * GIB, memory_rate=H100.memory_rate * 2.4 / 3.35)


@dataclass(frozen=True)
class Run:
    name: str
    tokens_per_second: float  # on each GPU
    model: str
    dtype: torch.dtype
    cluster: Cluster
    layout: str
    batching: Batching
    job: Job

    def estimate(self) -> Estimate:
        config = transformers.AutoConfig.from_pretrained(Path(__file__).parent / "models" / f"{self.model}.json")
        planner = Planner(empty_model(config, self.dtype), self.cluster, self.job)
        return planner.estimate(ParallelConfig.from_spec(self.layout), self.batching)


TORCHTITAN = Run(
    "torchtitan, Llama 3.1 8B on 8 H100s",
    5762,
    "llama-8b",
    torch.float32,
    Cluster(METAS_H100, 8, 8),
    "dp_shard=8,selective_checkpointing=true",
    Batching(2, 1),
    Job(8192, torch.bfloat16, recomputes=True),
)
RUNS = [
    TORCHTITAN,
    replace(
        TORCHTITAN, name="the same, compiled", tokens_per_second=6667, job=replace(TORCHTITAN.job, is_compiled=True)
    ),
    Run(
        "NeMo AutoModel, Llama 3 70B on 64 H100s",
        866.77,
        "llama-70b",
        torch.bfloat16,
        Cluster(H100, 64, 8),
        "cp=2,dp_shard=32",
        Batching(1, 4),
        Job(8192, recomputes=True, is_compiled=True),
    ),
]


def main() -> None:
    rows, errors = [], []
    for run in RUNS:
        estimated = run.estimate().tokens_per_second / run.cluster.size
        errors.append(estimated / run.tokens_per_second - 1)
        rows.append([run.name, f"{run.tokens_per_second:,.0f}", f"{estimated:,.0f}", f"{errors[-1]:+.0%}"])
    print(table(["run", "published tokens/s/GPU", "estimated", "error"], rows))
    sys.exit("An estimate is too far off." if max(map(abs, errors)) > MOST_ERROR else 0)


if __name__ == "__main__":
    main()
