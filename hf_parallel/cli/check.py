"""Find out whether this package works on this machine, and how fast the machine is. It needs no network.

It tries each collective, compares each attention kernel with the plain formula, trains a tiny model on each axis
in fp32 and bf16, compiled and not, against one process, and measures the rates that `plan --measured` takes.
It starts the ranks itself: one for each GPU over NCCL, two that share a single GPU over gloo, or two on the CPU.

  hf-parallel check
  hf-parallel check --only rate 'train/*/bf16'

Under a launcher it uses the ranks and devices that it was given, which tests a cluster:

  accelerate launch --multi_gpu --num_processes 8 --no_python hf-parallel check

The exit code is 0 if all that this machine can run has passed, 1 if a case failed or the time ran out, and 2 for
bad input.
"""

import argparse
from contextlib import closing

from hf_parallel.cli.flags import count, new_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--output",
        type=new_file,
        default="hf-parallel-check.json",
        metavar="FILE",
        help="the report (default: %(default)s)",
    )
    add("--only", nargs="+", default=[], metavar="CASE", help="names from the table, their first parts, or patterns")
    add("--ranks", type=count, metavar="N", help="how many to start (default: one for each GPU, and at least 2)")
    add("--timeout", type=count, default=150, metavar="SECONDS", help="after which a case has hung (default: 150)")
    add("--time-limit", type=count, default=450, metavar="SECONDS", help="for all cases together (default: 450)")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from hf_parallel.check.placement import Placement
    from hf_parallel.check.report import HEADER, Report, installed_versions, row
    from hf_parallel.check.suite import run_cases
    from hf_parallel.check.supervisor import Supervisors

    placement = Placement.here(arguments.ranks)
    supervisors = Supervisors(placement)
    is_first = supervisors.rank == 0
    report = Report(
        {
            "ranks": placement.size,
            "ranks_per_node": placement.per_node,
            "backend": placement.backend,
            "ranks_share_gpus": placement.shares_gpus,
        },
        installed_versions() | {"cuda": torch.version.cuda, "hip": torch.version.hip},
    )
    with closing(run_cases(placement, supervisors, arguments.only, arguments.timeout, arguments.time_limit)) as results:
        for result, facts in results:
            report.add(result, facts)
            if is_first:
                report.write(arguments.output)  # after every case, as the machine itself may go down in the next
                if len(report.results) == 1:
                    libraries = (f"{name} {report.versions[name]}" for name in ("torch", "transformers", "accelerate"))
                    print(f"{placement}; {', '.join(libraries)}\n\n{HEADER}")
                print(row(result), flush=True)
    report.is_finished = True
    if is_first:
        report.write(arguments.output)
        print(f"\n{report.summary()}\nThe report is in {arguments.output}.", flush=True)
    supervisors.leave()
    return 0 if report.has_passed else 1
