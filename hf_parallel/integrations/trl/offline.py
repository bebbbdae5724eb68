"""The adapters of TRL's trainers that learn from a dataset's own texts: SFT, reward modelling, DPO and KTO."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.engine.dataloader import DummyBatch, marked_like
from hf_parallel.engine.loss_weights import Inputs, Reduction
from hf_parallel.engine.rounds import RoundLoss, Turn
from hf_parallel.integrations.trl import other_models
from hf_parallel.integrations.trl.adapter import Refusals, TrlAdapter
from hf_parallel.integrations.trl.view import AcceleratorView
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.modeling.kernels import LIGER
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.utils.patching import temporarily

_KL = "kl_of_round"
# The others sort the pairs of a batch, or take a mean over its tokens.
_DPO_MEANS_OVER_PAIRS = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
}


class SFT(TrlAdapter):
    @property
    def known_loss(self) -> Reduction | None:
        trainer, model = self.trainer, self.parallel.structure.model
        is_stock = type(model).__module__.startswith("transformers.models.") and patchers_of(model) <= {"trl", LIGER}
        has_function = trainer.compute_loss_func is not None or "_loss_function" in vars(model)
        return (
            Reduction() if is_stock and self.has_stock_loss and not (has_function or trainer.label_smoother) else None
        )


class Reward(TrlAdapter):
    """A batch holds all chosen rows, and then all rejected ones, so it stays whole."""

    @property
    def known_loss(self) -> RoundLoss:
        return RoundLoss(self.has_stock_loss, spans_step=self.has_stock_loss, join=_refuse_to_join_pairs)

    def refusals(self, layout: ParallelConfig) -> Refusals:
        if (layout.num_microbatches or 1) > 1:
            yield "num_microbatches above 1", "Splitting a batch would part its pairs. Use gradient_accumulation_steps."

    def adapt(self, plugin: ParallelPlugin) -> ParallelPlugin:
        return replace(plugin, num_microbatches=1)


class _WithReference(TrlAdapter):
    """The reference's log-probabilities are computed before a step's passes, as if they had been precomputed."""

    column: str  # one in which TRL looks for them

    @contextmanager
    def constructing(self, plugin: ParallelPlugin) -> Iterator[None]:
        self.around("_precompute_ref_logps", self._precompute)
        # That would read the whole model on every rank, or take one rank's shards for it.
        with super().constructing(plugin), temporarily(self._file, "hash_module", lambda _: None):
            yield

    @contextmanager
    def computing_loss(self, microbatch: dict[str, Any], turn: Turn | None) -> Iterator[None]:
        is_scored = self.column in microbatch
        with super().computing_loss(microbatch, turn), temporarily(self.trainer, "precompute_ref_logps", is_scored):
            yield

    @property
    def _file(self) -> Any:
        return sys.modules[self.classes[0]._precompute_ref_logps.__module__]

    @property
    def _reference(self) -> Any:
        return self.trainer.model if self.trainer.ref_model is None else self.trainer.ref_model

    def _precompute(self, stock: Callable[..., Any], dataset: Any, *args: Any) -> Any:
        trainer = self.trainer
        if trainer._precompute_model_hash is None:
            trainer._precompute_model_hash = other_models.fingerprint(self._reference, self.parallel)
        # The results pass through a file, which for a dataset in memory lies in a folder of each process's own.
        writes = trainer.accelerator.is_local_main_process or not getattr(dataset, "cache_files", None)
        with temporarily(trainer, "accelerator", AcceleratorView(trainer.accelerator, is_main_process=writes)):
            return stock(dataset, *args)


class DPO(Reward, _WithReference):
    column = "ref_chosen_logps"

    @property
    def known_loss(self) -> RoundLoss:
        if self.has_stock_loss and {*self.trainer.args.loss_type} <= _DPO_MEANS_OVER_PAIRS:
            return replace(super().known_loss, scored=self._scored)
        unknown = RoundLoss(is_known=False, join=_refuse_to_join_pairs)
        return replace(unknown, scored=self._scored) if self.has_stock_loss else unknown

    def _scored(self, batches: Sequence[Inputs]) -> Sequence[Inputs]:
        if self.column in batches[0]:
            return batches
        scoring = partial(self.trainer.compute_ref_log_probs, self._reference)
        scores = other_models.map_batches(self._reference, scoring, batches)
        return [
            marked_like(batch, {**batch, self.column: chosen, "ref_rejected_logps": rejected})
            for batch, (chosen, rejected) in zip(batches, scores, strict=True)
        ]


class KTO(_WithReference):
    """Its estimate of the KL divergence is a mean over a round, of each prompt with its neighbour's completion."""

    column = "ref_logps"
    _data_ranks = 1  # for which neighbours were chosen

    @property
    def known_loss(self) -> RoundLoss:
        if not self.has_stock_loss:
            return RoundLoss(is_known=False)
        return RoundLoss(is_known=True, scored=lambda batches: list(map(self._scored, batches)))

    @contextmanager
    def constructing(self, plugin: ParallelPlugin) -> Iterator[None]:
        self._data_ranks = _data_ranks(plugin)
        self.around("_prepare_dataset", self._for_whole_rounds)
        with super().constructing(plugin):
            yield

    def refusals(self, layout: ParallelConfig) -> Refusals:
        if self.trainer.calculate_KL and _data_ranks(layout) != self._data_ranks:
            yield "a layout that is chosen after its data was prepared", "Give the layout yourself."
        if self.trainer.calculate_KL and self.trainer._is_vision_dataset and self._data_ranks > 1:
            remedy = (
                "Its collator would pair rows within a rank. Use tp_size, cp_size or pp_size, or apo_zero_unpaired."
            )
            yield "images on several data-parallel ranks", remedy

    def adapt(self, plugin: ParallelPlugin) -> ParallelPlugin:
        return replace(plugin, num_microbatches=plugin.num_microbatches or 1)

    @contextmanager
    def computing_loss(self, microbatch: dict[str, Any], turn: Turn | None) -> Iterator[None]:
        with super().computing_loss(microbatch, turn), ExitStack() as stack:
            if (estimate := microbatch.get(_KL)) is not None:
                stack.enter_context(temporarily(self.trainer, "_compute_kl_logps", lambda *_: estimate))
                del microbatch[_KL]  # TRL would give it to the model.
            yield

    def _for_whole_rounds(self, stock: Callable[..., Any], dataset: Any, processor: Any, args: Any, name: str) -> Any:
        with temporarily(args, "per_device_train_batch_size", args.per_device_train_batch_size * self._data_ranks):
            return stock(dataset, processor, args, name)

    def _scored(self, batch: Inputs) -> Inputs:
        trainer, scored = self.trainer, dict(batch)
        if self.column not in batch and trainer._is_vision_dataset:
            scored |= self._reference_with_images(batch)
        elif self.column not in batch:
            scored[self.column], scored["ref_KL_logps"] = trainer.compute_ref_log_probs(self._reference, batch)
        if trainer.calculate_KL:
            differences = trainer._compute_kl_logps(trainer.model, scored) - scored["ref_KL_logps"]
            totals = torch.stack([differences.sum(), differences.new_tensor(len(differences))])
            total, rows = self.parallel.mesh.dp.all_reduce_(totals * (not isinstance(batch, DummyBatch)))
            scored |= {_KL: total / rows, "ref_KL_logps": torch.zeros_like(differences)}
        return marked_like(batch, {name: value for name, value in scored.items() if value is not None})

    def _reference_with_images(self, batch: Inputs) -> dict[str, Tensor | None]:
        """`compute_ref_log_probs` would leave them out. What scores the mismatched rows can score any."""
        trainer, file = self.trainer, self._file
        own = {name: value for name, value in batch.items() if not name.startswith("KL_")}
        own |= {f"KL_{name}": batch[name] for name in ("input_ids", "attention_mask", "completion_mask")}
        with ExitStack() as stack:
            if trainer.ref_model is None:
                stack.enter_context(
                    file.use_adapter(trainer.model, "ref" if "ref" in trainer.model.peft_config else None)
                )
            mismatched = trainer._compute_kl_logps(self._reference, batch)
            stack.enter_context(temporarily(trainer, "calculate_KL", True))
            return {self.column: trainer._compute_kl_logps(self._reference, own), "ref_KL_logps": mismatched}


def _data_ranks(layout: ParallelConfig) -> int:
    return ParallelDims.of(layout, launch.world_size()).size("dp")


def _refuse_to_join_pairs(_: Sequence[Inputs]) -> NoReturn:
    raise ValueError(
        "The loss needs the pairs of all data-parallel ranks in one batch, but the collator does not make that batch "
        "again: it is random, or the script has changed a batch. Use tp_size, cp_size or pp_size."
    )
