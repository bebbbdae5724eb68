"""Whether a model's loss compares each position with the next label, which decides how many labels count."""

from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_parallel.modeling.dry_run import EndOfDryRun, FakeWeights, dry_run, example_inputs
from hf_parallel.modeling.introspection import without_adapters

# They take a row for each codebook, which a dry run does not give them, and labels that are shifted already.
_OF_CODEBOOKS = ("musicgen_decoder", "musicgen_melody_decoder")


def shifts_labels(model: Any, *, is_known_decoder: bool = False) -> bool:
    """Causal models do, but for a few such as BART's decoder. A dry run shows whether the first label is a target."""
    inner = without_adapters(model)
    if not any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(inner).__mro__):
        is_causal = LOSS_MAPPING.get(getattr(inner, "loss_type", None)) is ForCausalLMLoss
        return is_causal and not getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    if inner.config.model_type in _OF_CODEBOOKS:
        return False
    watcher = _TargetWatcher(inner)
    if not is_known_decoder:
        with suppress(Exception):  # The model's own code may raise anything, and is then taken at its name.
            dry_run(inner, {**example_inputs(inner, 1, 4, 4), "labels": torch.tensor([[1, 0, 0, 0]])}, watcher)
    return not watcher.saw_first_label


class _TargetWatcher(FakeWeights):
    saw_first_label = False

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            self.saw_first_label = bool((args[1] == 1).any())
            raise EndOfDryRun
        return super().call(func, args, kwargs)
