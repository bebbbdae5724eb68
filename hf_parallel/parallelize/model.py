"""The one place that says in which order a model is transformed."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.context_parallel.apply import ContextParallel
from hf_parallel.context_parallel.collator import SequenceCollator
from hf_parallel.context_parallel.rope import RopeReach
from hf_parallel.data_parallel.fsdp import FullySharded, ranks_that_meet
from hf_parallel.data_parallel.scattered_grads import ScatteredGradients
from hf_parallel.data_parallel.stage_reduction import StageReduction
from hf_parallel.data_parallel.unreached_blocks import UnreachedBlocks
from hf_parallel.distributed import launch
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.distributed.one_process import OneProcess
from hf_parallel.distributed.shard_spec import ShardSpec
from hf_parallel.expert_parallel.apply import ExpertParallel
from hf_parallel.expert_parallel.router_loss import RouterLoss
from hf_parallel.modeling.causal_loss import shifts_labels
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.modeling.kernels import LIGER
from hf_parallel.modeling.quantized import matrix_parameters
from hf_parallel.modeling.router_logits import has_router_loss
from hf_parallel.ops.linear import LEAST_BYTES, GradAccumulator
from hf_parallel.parallelize import validate
from hf_parallel.parallelize.activation_checkpointing import count_blocks_of_all_stages, keep_attention
from hf_parallel.parallelize.backbones import Backbones
from hf_parallel.parallelize.decide import Decisions, decide
from hf_parallel.parallelize.deepstack import Deepstack
from hf_parallel.parallelize.hidden_states import HiddenStates
from hf_parallel.parallelize.hooks import UserHooks
from hf_parallel.parallelize.meters import Meters
from hf_parallel.parallelize.mlp_tiles import MlpTiles
from hf_parallel.pipeline_parallel.schedules import SCHEDULES, Pipeline
from hf_parallel.pipeline_parallel.stage import Stages
from hf_parallel.pipeline_parallel.stage_io import extents_of
from hf_parallel.plans.apply import apply_rules, attach_head, describe
from hf_parallel.plans.registry import plan_for
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.tensor_parallel.whole_head import WholeHead
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.rewrapping import WrapperKeeper
from hf_parallel.weights import materialize
from hf_parallel.weights.sharded import ShardedWeights

logger = logging.getLogger("hf_parallel")
# Their losses are a mean over labels. Others, such as CLIP's or that of BERT's pretraining, are checked as a user's is.
_USUAL_HEADS = ("LM", "LMHeadModel", "Generation", "Classification", "QuestionAnswering", "MultipleChoice")


class ParallelModel:
    """Transforms `model` in place, re-points `optimizer`, and keeps the parts. A part whose axis is unused is None."""

    def __init__(
        self,
        model: Any,
        config: ParallelConfig,
        device: torch.device,
        timeout: timedelta,
        step: StepShape,
        optimizer: Optimizer | None = None,
        autocast: torch.dtype | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        # 1. Decide and refuse, while the model is untouched.
        decisions = decide(model, config, launch.world_size(), step)
        if optimizer is not None:
            validate.check_optimizer(optimizer, model.parameters())
        self.structure = structure = decisions.structure
        inner, assignment = structure.model, decisions.assignment
        schedule = SCHEDULES[assignment.schedule if assignment else "gpipe"]
        self.module, self.config, self.decisions, self.is_running = model, config, decisions, False
        self.timeout, self.autocast = timeout, autocast
        self._fault: ValueError | None = None
        self.has_router_loss = has_router_loss(inner)
        self.shifts_labels = shifts_labels(inner, is_known_decoder=plan_for(inner).decoder)
        self.matrix_parameters = matrix_parameters(model)
        self.mesh = mesh = mesh or Mesh(decisions.dims, device, timeout, last_stage_first=not schedule.v_shaped)
        materialize.start_from_rank_zero(model, mesh)
        _log(decisions)

        # 2. Attach the communication of each axis, and learn from it where each parameter goes.
        self.meters = Meters(structure, mesh, shifts_labels=self.shifts_labels) if config.log_throughput else None
        self.sequence = SequenceParallel(mesh.tp, decisions.blocks_with_other_inputs) if config.splits_tokens else None
        self.stages = Stages(inner, assignment, mesh.pp.rank, device) if assignment else None
        self.head = attach_head(structure, decisions.rules, mesh.tp)
        least_bytes = LEAST_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        self.accumulator = GradAccumulator(model, 0 if self.stages else least_bytes)  # A schedule may postpone any.
        if self.head:
            self.head.accumulator = self.accumulator
        self.sharding = sharding = apply_rules(
            structure, decisions.rules, Sharding(mesh.tp, self.accumulator), self.sequence
        )
        layers, mlps = decisions.moe_layers, decisions.mlps
        self.experts = ExpertParallel(structure, layers, mesh.ep, overlaps=not mlps) if layers else None
        self.tiles = MlpTiles(structure, mlps, config.mlp_tiles, self.defer, has_ep=bool(layers)) if mlps else None
        if config.selective_checkpointing:
            keep_attention(structure.blocks, is_in_ring=config.cp_size > 1)
        self.router_loss = RouterLoss(inner, mesh, self.defer)
        self.accumulator.recomputation.watch(structure.blocks)
        self.context = None
        if config.cp_size > 1:
            self.context = ContextParallel(structure, mesh.cp, config.cp_method, self.refuse, decisions.flash_calls)
        self.whole_head = WholeHead(structure, mesh.tp) if self.head and self.head.is_split else None
        self.rope = RopeReach(inner)
        around_forward(getattr(inner, "base_model", inner), self._with_whole_outputs_only)
        self.one_process = OneProcess(mesh, self.refuse)
        states, self.backbones = HiddenStates(self.context, self.sequence, self.stages), Backbones(structure)
        self.hooks = UserHooks(model, structure, self.backbones, sharding, states, mesh, self.refuse, self.defer)
        if self.context and self.context.towers:
            self.context.towers.is_watched = lambda: self.hooks.see_whole and self.hooks.are_inside_backbones()
        if (self.context or self.sequence) and (text_model := structure.body(structure.main_stacks[0])):
            Deepstack(structure.main_stacks[0], states).attach(text_model)
            if structure.towers and text_model not in self.backbones.modules:  # Phi-4's holds its towers.
                states.attach(text_model)
        for backbone in self.backbones.modules:
            is_tower = backbone in map(structure.body, structure.towers)
            (HiddenStates(None, None, self.stages) if is_tower else states).attach(backbone)
            around_forward(backbone, self.hooks.wrapping_new)
        self.backbones.attach()
        self.weights = ShardedWeights.of(model, mesh, self._spec_of, self.stages.holders() if self.stages else None)
        optimizer_names = {} if optimizer is None else {p: name for name, p in self.weights.parameters().items()}

        # 3. Drop the other stages, shard what is left on the meta device, and only then fill it.
        self.pipeline = None
        if self.stages:
            dtype = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
            self.pipeline = Pipeline(schedule, mesh.pp, device, dtype, self.accumulator)
            self.pipeline.bubble = self.meters.bubble if self.meters else None
            self.stages.keep_only_mine(self.weights.shard_shapes())
            self.weights.all_modules = self.stages.all_modules
            count_blocks_of_all_stages(inner, self.stages)
        sharding.forget_parameters()
        if self.experts:
            self.experts.forget_parameters()
        originals = materialize.to_meta_shards(self.weights, everything=config.uses_fsdp)
        self.fsdp = self._fully_shard(autocast) if config.uses_fsdp else None
        self.scattered, self.stage_reduction = ScatteredGradients(self.weights), None
        if self.fsdp and assignment and config.shard_optimizer:
            blocks_of = [[assignment.flow.blocks[place].module for place in places] for places in assignment.stages]
            self.stage_reduction = StageReduction(blocks_of)
        self.unreached = None
        if self.data_ranks_meet and not self.stages:  # A pipeline runs every block's backward pass.
            blocks = self.fsdp.blocks if self.fsdp else structure.blocks
            self.unreached = UnreachedBlocks(blocks, ranks_that_meet(mesh), mesh.device)
        if optimizer is not None:
            materialize.repoint(optimizer, optimizer_names, self.weights)
        del optimizer_names  # the last reference to the whole parameters but `originals`
        materialize.fill_shards(self.weights, originals)
        self.wrappers = WrapperKeeper([*structure.names, *model.modules()])
        self.wrappers.restore_after(inner, "train", "set_use_kernels", "reset_kernels")

    @property
    def data_ranks_meet(self) -> bool:
        """Whether they talk inside the model, and so must all run the same passes."""
        return self.fsdp is not None or self.experts is not None

    @property
    def has_own_loss(self) -> bool:
        """Whether the model's loss is now anything but a usual one of Transformers, or Liger's fusion of that."""
        inner = self.structure.model
        is_stock = type(inner).__module__.startswith("transformers.models.") and "_loss_function" not in vars(inner)
        is_usual = type(inner).__name__.endswith(_USUAL_HEADS)
        return not (is_stock and is_usual and patchers_of(inner) <= ({LIGER} if self.head else set()))

    @property
    def takes_split_batches(self) -> bool:
        """Whether model and loss are known to work on a shard of the sequence."""
        is_known = self.decisions.splits_in_collator and self.shifts_labels
        is_watched = self.hooks.change_tensors or self.has_embedding_noise
        return is_known and not (is_watched or self.has_own_loss or patchers_of(self.structure.model))

    @property
    def has_embedding_noise(self) -> bool:
        """NEFTune's, whose size depends on the length of the sequences."""
        return hasattr(self.structure.embedding, "neftune_noise_alpha")

    def splitting_collator(self, collator: Callable[[Any], Any], *, stock_loss: bool) -> Callable[[Any], Any]:
        """Under cp_size it splits the sequence, if model and loss are known to allow it. Else the first block does."""
        if stock_loss and self.takes_split_batches:
            return SequenceCollator(collator, self.mesh.cp.rank, self.mesh.cp.size)
        return collator

    def refuse(self, cause: ValueError | str) -> NoReturn:
        """From inside a step. Raising on one stage would leave the others waiting, so a pipeline does it at the end."""
        fault = ValueError(cause) if isinstance(cause, str) else cause
        if self.stages:
            self.stages.abort(fault)
        raise fault

    def defer(self, fault: ValueError) -> None:
        """The pass goes on, and all ranks hear of `fault` at the end of the step."""
        self._fault = self._fault or fault

    def take_fault(self) -> ValueError | None:
        fault, of_stages, self._fault = self._fault, self.stages.take_fault() if self.stages else None, None
        return fault or of_stages

    def _spec_of(self, tensor: Tensor) -> ShardSpec:
        spec = self.sharding.spec_of(tensor)
        return self.experts.spec_of(tensor, spec) if self.experts else spec

    def _fully_shard(self, autocast: torch.dtype | None) -> FullySharded:
        weights, decisions, held = self.weights, self.decisions, set(self.module.modules())
        dealt_out = {
            parameter for name, parameter in weights.parameters().items() if "ep" in weights.specs[name].shards
        }
        units = (layer.outermost for layer in decisions.moe_layers)
        experts = {unit: dealt_out.intersection(unit.parameters()) for unit in units if unit in held}
        options: dict[str, Any] = {"is_plain_decoder": decisions.reads_only_backwards, "experts": experts}
        return FullySharded(self.module, self.structure, self.mesh, autocast, **options)

    def _with_whole_outputs_only(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.sequence and self.stages and self.stages.is_in_lockstep:
            self.sequence.expect(extents_of({"input_ids": args[0]} if args else kwargs)["source"])
        if cause := validate.partial_output(kwargs, self.config):
            self.refuse(cause)
        wants_router_logits = kwargs.get("output_router_logits") or has_router_loss(self.module)
        if wants_router_logits and not self.has_router_loss and (self.stages or self.context):
            self.refuse(
                "Under pp_size or cp_size, output_router_logits must be set in the model's config before the Trainer "
                "is built."
            )
        return forward(*args, **kwargs)


def _log(decisions: Decisions) -> None:
    logger.info("Layout: %s", decisions.dims)
    if assignment := decisions.assignment:
        sizes = [len(blocks) for blocks in assignment.stages]
        logger.info("Pipeline: the %s schedule, with %s blocks in the stages", assignment.schedule, sizes)
    if decisions.rules:
        logger.info("Tensor-parallel plan:\n  %s", "\n  ".join(describe(decisions.rules)))
