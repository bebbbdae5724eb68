"""The choice of a model's pipeline schedule and stages, and of the rank of each. Nothing is changed here."""

from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise

from torch import nn
from transformers import PreTrainedModel

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.pipeline_parallel.partition import Cost, costs_of, partition
from hf_parallel.pipeline_parallel.schedules import SCHEDULES
from hf_parallel.pipeline_parallel.simulator import step_time
from hf_parallel.pipeline_parallel.tracer import Dataflow, trace

# A later one must be clearly faster than an earlier one, which sends or holds less. GPipe never is.
CANDIDATES = ("1f1b", "zbv", "interleaved", "dualpipev")
_CLEARLY_FASTER = 0.98
_INSTEAD = "Use dp_shard_size or tp_size."
_TIED_ACROSS_RANKS = 1.05  # for all-reducing the gradient of a second copy of the embedding


@dataclass(frozen=True)
class StageAssignment:
    flow: Dataflow
    schedule: str
    stages: list[range]  # the places of each one's blocks
    ranks: list[int]  # the pipeline rank of each stage
    users: dict[str, set[int]]  # the places that need each parameter
    costs: list[Cost]  # of each stage

    def stage_of(self, place: int) -> int:
        return next((stage for stage, places in enumerate(self.stages) if place in places), len(self.stages) - 1)

    def rank_of(self, place: int) -> int:
        return self.ranks[self.stage_of(place)]

    def holders(self, name: str) -> tuple[int, ...]:
        return tuple(sorted({self.rank_of(place) for place in self.users[name]}))


class StageAssigner:
    """Traces a model once, and can then partition it in any number of ways."""

    def __init__(self, structure: ModelStructure) -> None:
        model = structure.model
        try:
            self._flow = trace(structure)
        except Exception as error:  # The model's own code may raise anything.
            blocks = f"the blocks of {type(model).__name__}"
            raise ValueError(f"pp_size cannot find out what passes between {blocks}: {error}. {_INSTEAD}") from error
        self._users = _users(model, self._flow)
        self._matrices = [name for name, parameter in model.named_parameters() if parameter.ndim > 1]
        users = {parameter: self._users[name] for name, parameter in model.named_parameters()}
        # Schedules with equally many stages on a rank share both.
        self._costs = costs = cache(partial(costs_of, model, self._flow, users))
        obstacles = self._flow.obstacles
        self._partition = cache(lambda per_rank, count: partition(costs(per_rank), count, obstacles))

    def assign(self, config: ParallelConfig, step: StepShape) -> StageAssignment:
        assignments, refusals = [], []
        for schedule in CANDIDATES if config.pp_schedule == "auto" else [config.pp_schedule]:
            try:
                assignments.append(self._assign_for(schedule, config))
            except ValueError as refusal:
                refusals.append(refusal)
        if not assignments:
            raise refusals[0]
        if len(assignments) == 1:
            return assignments[0]
        count = min(step.microbatches, 8 * config.pp_size)  # More would not change the ranking.
        best, *others = [(self._time(assignment, count, step.recomputes), assignment) for assignment in assignments]
        for other in others:
            best = other if other[0] < _CLEARLY_FASTER * best[0] else best
        return best[1]

    def _time(self, assignment: StageAssignment, count: int, recomputes: bool) -> float:
        is_tied = any(len(assignment.holders(name)) > 1 for name in self._matrices)
        on_paper = step_time(SCHEDULES[assignment.schedule], assignment.costs, count, recomputes=recomputes)
        return on_paper * (_TIED_ACROSS_RANKS if is_tied else 1)

    def _assign_for(self, schedule: str, config: ParallelConfig) -> StageAssignment:
        flow, per_rank = self._flow, SCHEDULES[schedule].stages_per_rank
        count, blocks = config.pp_size * per_rank, len(flow.blocks)
        makes = f"pp_size={config.pp_size} with the {schedule} schedule makes {count} stages"
        if count > blocks:
            remedy = "pp_schedule='1f1b'" if config.pp_size <= blocks else f"a pp_size of at most {blocks}"
            raise ValueError(f"{makes}, but the model has only {blocks} blocks. Use {remedy}.")
        costs, stages = self._costs(per_rank), self._partition(per_rank, count)
        if stages is None:
            reason = next(iter(flow.obstacles.values()))
            raise ValueError(f"{makes}, but the model cannot be partitioned into so many: {reason}. {_INSTEAD}")

        if sizes := config.pp_partition:
            remedy = f"Use one such as pp_partition={[len(stage) for stage in stages]}."
            if len(sizes) != count:
                raise ValueError(f"{makes}, but pp_partition has {len(sizes)}. {remedy}")
            if sum(sizes) != blocks:
                raise ValueError(f"pp_partition adds up to {sum(sizes)} blocks, but the model has {blocks}. {remedy}")
            stages = [range(*edges) for edges in pairwise([0, *accumulate(sizes)])]
            if reason := next((flow.obstacles[s.start] for s in stages if s.start in flow.obstacles), ""):
                raise ValueError(f"pp_partition starts a stage where something would be lost: {reason}. {remedy}")
        ranks = SCHEDULES[schedule].ranks(config.pp_size)
        stage_costs = [sum(costs[stage.start : stage.stop], Cost()) for stage in stages]
        return StageAssignment(flow, schedule, stages, ranks, self._users, stage_costs)


def _users(model: nn.Module, flow: Dataflow) -> dict[str, set[int]]:
    """What the dry run did not use goes first if it is part of a body, like a tower, and else with the head.

    A user's own layer may be for either end, as one task's prefix or head is, and so it goes to both.
    """
    last, parts = len(flow.blocks), [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    stock = [part for part in parts if type(part).__module__.startswith("transformers.")]
    bodies = [part.base_model for part in parts if part in stock or part.base_model is not part]
    unused = {parameter: {0, last} for parameter in model.parameters()}
    for place, modules in ((last, stock), (0, [*bodies, *flow.towers])):
        unused |= {parameter: {place} for module in modules for parameter in module.parameters()}
    names = {parameter: name for name, parameter in model.named_parameters()}
    users = {name: set(flow.users.get(name, ())) for name in names.values()}
    for place, block in enumerate(flow.blocks):
        for parameter in block.module.parameters():
            users[names[parameter]].add(place)
    return {name: users[name] or unused[parameter] for parameter, name in names.items()}
