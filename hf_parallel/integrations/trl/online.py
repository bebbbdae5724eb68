"""The adapters of TRL's trainers that learn from what the model samples: GRPO, RLOO and distillation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.engine.dataloader import DummyBatch, agree_on_batches, marked_like
from hf_parallel.engine.loss_weights import Inputs, Reduction
from hf_parallel.engine.rounds import RoundLoss, Turn
from hf_parallel.integrations.prepare import prepared
from hf_parallel.integrations.trl import generation_batch, other_models, vllm_sync
from hf_parallel.integrations.trl.adapter import Refusals, TrlAdapter
from hf_parallel.integrations.trl.rollouts import Rollout
from hf_parallel.parallelize.generate import score
from hf_parallel.pipeline_parallel.microbatch import scatter_inputs
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import on_meta

_OVER_TOKENS = Reduction("column", "loss_mask")
_DERIVED = ("input_ids", "attention_mask", "loss_mask")  # for the engine, which knows nothing of completions


class Online(TrlAdapter):
    """Data ranks sample and score their own prompts. TRL then shuffles and splits all of them, as in one process."""

    _holds_all_completions = False  # in TRL's buffer, and not only this rank's
    _showing: ExitStack  # what it enters lasts until TRL has split a generation batch

    @property
    def known_loss(self) -> RoundLoss:
        return RoundLoss(self.has_stock_loss, join=_join)

    @contextmanager
    def constructing(self, plugin: ParallelPlugin) -> Iterator[None]:
        self.around("_prepare_inputs", self._my_batch)
        self.around("_generate_and_score_completions", self._roll_out)
        with super().constructing(plugin):
            yield
        if self.parallel.fsdp:
            self.parallel.fsdp.may_gather_once = self.trainer.args.ds3_gather_for_generation
        if self.trainer.use_vllm and self.parallel.weights.is_spread:
            vllm_sync.attach(self.trainer.vllm_generation, self.parallel)

    def refusals(self, layout: ParallelConfig) -> Refusals:
        trainer, args, dims = self.trainer, self.trainer.args, ParallelDims.of(layout, launch.world_size())
        shares_batches = dims.size("model_parallel") > 1
        if args.use_vllm and args.vllm_mode == "colocate" and (shares_batches or layout.shards_weights):
            yield f"vllm_mode='colocate' under {dims}", "Use vllm_mode='server', or dp_replicate_size alone."
        if getattr(args, "use_transformers_continuous_batching", False):
            yield "use_transformers_continuous_batching", "It converts the model's weights. Remove it, or use vLLM."
        has_tools = getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None)
        if has_tools and (shares_batches or (layout.shards_weights and not args.use_vllm)):
            cause = "Ranks would call a tool more than once, or generate unequally often."
            yield f"tools or environments under {dims}", f"{cause} Use dp_replicate_size, or dp_shard_size with vLLM."
        casts_head = getattr(args, "cast_lm_head_to_fp32", False) and (layout.uses_fsdp or layout.pp_size > 1)
        if casts_head and trainer.model.get_output_embeddings().weight.dtype != torch.float32:
            yield f"cast_lm_head_to_fp32 under {dims}", "Convert the head before the trainer is built."

    def adapt(self, plugin: ParallelPlugin) -> ParallelPlugin:
        return replace(plugin, num_microbatches=plugin.num_microbatches or 1)

    def _my_batch(self, stock: Callable[..., Any], batch: Any) -> Any:
        if isinstance(batch, Mapping):  # Evaluation prepares a batch twice.
            return batch
        with ExitStack() as self._showing:
            inputs = stock(batch)
        data = self.parallel.mesh.dp
        if self._holds_all_completions and self.trainer.model.training:
            inputs = scatter_inputs(inputs, len(inputs["completion_ids"]), data.size)[data.rank]
        return agree_on_batches([marked_like(inputs, _with_derived(inputs))], self.parallel.mesh)[0]

    def _roll_out(self, stock: Callable[..., Any], prompts: list[Any]) -> Any:
        trainer, data, rollout = self.trainer, self.parallel.mesh.dp, Rollout(prompts, self.parallel.mesh)
        with phase("rollout"), rollout.running(trainer):
            scored = stock(rollout.prompts)
        if not trainer.model.training:
            return DummyBatch(scored) if rollout.is_spare else scored
        outlines = data.all_gather_object(on_meta(dict(scored)))
        self._holds_all_completions = data.size > 1 and generation_batch.can_join(outlines)
        if not self._holds_all_completions:
            return scored
        rows = trainer.args.per_device_train_batch_size * data.size
        self._showing.enter_context(temporarily(trainer.args, "per_device_train_batch_size", rows))
        return generation_batch.join(rollout.of_all(scored))


class RLOO(Online):
    @contextmanager
    def constructing(self, plugin: ParallelPlugin) -> Iterator[None]:
        self.around("_get_per_token_logps_and_entropies", _scoring)
        with super().constructing(plugin):
            yield

    def adapt(self, plugin: ParallelPlugin) -> ParallelPlugin:
        generation_batch.settle_sizes(self.trainer.args, ParallelDims.of(plugin, launch.world_size()))
        return super().adapt(plugin)


class GRPO(RLOO):
    @property
    def known_loss(self) -> RoundLoss:
        args, known = self.trainer.args, super().known_loss
        if args.entropy_coef or args.use_adaptive_entropy:  # a mean over tokens, beside one over something else
            return replace(known, is_known=False)
        return replace(known, reduction=_OVER_TOKENS) if args.loss_type == "bnpo" else known

    def adapt(self, plugin: ParallelPlugin) -> ParallelPlugin:
        """The quantile is that of a round, which must then run at once."""
        plugin = super().adapt(plugin)
        return replace(plugin, num_microbatches=1) if self.trainer.args.top_entropy_quantile < 1 else plugin


class Distillation(Online):
    """TRL multiplies by both heads itself. The student's is lent to it as to any loss, and the teachers' here."""

    @property
    def known_loss(self) -> RoundLoss:
        known = replace(super().known_loss, in_evaluation=_OVER_TOKENS)
        # Stages cannot call a teacher from inside the loss, and ranks that meet in one must all call it.
        is_needed = self.parallel.stages or (self.parallel.data_ranks_meet and len(self.trainer.teacher_models) > 1)
        if not (is_needed and self.has_stock_loss):
            return known
        return replace(known, scored=lambda batches: list(map(self._scored, batches)))

    @contextmanager
    def constructing(self, plugin: ParallelPlugin) -> Iterator[None]:
        self._microbatch: Inputs = {}
        self.around("_get_last_hidden_state", self._hidden_states)
        with super().constructing(plugin):
            yield

    @contextmanager
    def running_passes(self) -> Iterator[None]:
        with ExitStack() as stack:
            for teacher in filter(prepared, self.trainer.teacher_models.values()):
                head = other_models.whole_head(teacher)
                stack.enter_context(temporarily(teacher, "get_output_embeddings", lambda head=head: head))
            yield

    @contextmanager
    def computing_loss(self, microbatch: dict[str, Any], turn: Turn | None) -> Iterator[None]:
        with super().computing_loss(microbatch, turn), temporarily(self, "_microbatch", microbatch):
            yield

    def _scored(self, batch: Inputs) -> Inputs:
        """Each teacher sees all rows, so that all ranks call it."""
        trainer, names = self.trainer, ("pixel_", "image_", "spatial_shapes", "token_type_ids", "mm_token_type_ids")
        given = batch["input_ids"], batch["attention_mask"], batch["completion_ids"].shape[1]
        images = {name: value for name, value in batch.items() if name.startswith(names)}
        with torch.no_grad():
            states = {
                _column(name): trainer._get_last_hidden_state(teacher.eval(), *given, **images)
                for name, teacher in trainer.teacher_models.items()
            }
        return marked_like(batch, {**batch, **states})

    def _hidden_states(self, stock: Callable[..., Tensor], model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        for name, teacher in self.trainer.teacher_models.items():
            if teacher is model and (states := self._microbatch.get(_column(name))) is not None:
                teachers = self._microbatch.get("teacher_id", [name] * len(states))
                return states[[row for row, each in enumerate(teachers) if each == name]]
        return _scoring(stock, model, *args, **kwargs)


def _scoring(stock: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    call = partial(stock, model, *args, **kwargs)
    return score(parallel, call) if (parallel := prepared(model)) else call()


def _column(teacher: str | None) -> str:
    return f"hidden_states_of_{teacher}"


def _with_derived(batch: Inputs) -> dict[str, Any]:
    tokens, mask = (torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
    derived = tokens, mask, batch["completion_mask"] * batch.get("tool_mask", 1)
    return dict(zip(_DERIVED, derived, strict=True)) | dict(batch)


def _join(batches: Sequence[Inputs]) -> dict[str, Any]:
    parts = [{name: value for name, value in batch.items() if name not in _DERIVED} for batch in batches]
    if not generation_batch.can_join(parts):
        raise ValueError(
            "The loss needs the completions of all data-parallel ranks in one batch, but batches with images, or that "
            "a subclass has padded itself, cannot be joined. Use tp_size, cp_size or pp_size."
        )
    return _with_derived(generation_batch.join(parts))
