"""Made-up global batches, padded, packed and with images, with the targets that a model's head takes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.collator import IGNORED_LABEL
from hf_parallel.modeling.dry_run import example_inputs
from hf_parallel.modeling.extra_columns import extra_columns
from hf_parallel.modeling.introspection import embedding_of, without_adapters
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.verify.images import Batch, with_images
from hf_parallel.verify.shrink_sizes import special_tokens

# A prime, so that no number of ranks divides it, and several times a tiny model's sliding window.
_LENGTH, _TARGET_LENGTH = 23, 11
_PADDING = (0, 9, 4, 14, 1, 6)
_DOCUMENTS = ((5, 7, 11), (14, 9), (23,), (4, 3, 10, 6))


def offers(model: Any, rows: int) -> Iterator[dict[str, Batch]]:
    """Batches by name, for each form of target in turn. Only running the model shows which form it takes."""
    inner = without_adapters(model)
    accepted = inspect.signature(inner.forward).parameters
    example = example_inputs(inner, rows, _LENGTH, _TARGET_LENGTH)
    if "input_ids" in example:
        padded, real = _padded(inner, rows)
        inputs = {"padded": ({name: value for name, value in padded.items() if name in accepted}, real)}
        if "position_ids" in accepted and "decoder_input_ids" not in accepted:
            inputs["packed"] = _packed(inner, rows)
        if images := with_images(inner, padded, real):
            inputs["image"] = images
    else:
        media = {name: torch.randn_like(value) for name, value in example.items() if value.is_floating_point()}
        inputs = {"plain": (media, torch.ones(rows, _LENGTH, dtype=torch.bool))}

    forms = [_answers] if "start_positions" in accepted else [_token_labels, _row_labels]
    if "decoder_input_ids" in accepted and embedding_of(inner, "output") is not None:
        forms = [_target_text]
    extra = extra_columns(inner, rows, _LENGTH, _TARGET_LENGTH)
    if extra and (vocabulary := getattr(inner.config.get_text_config(), "vocab_size", None)):  # They may be tokens.
        extra = map_tensors(lambda each: each.clamp(max=vocabulary - 1) if each.dtype == torch.long else each, extra)
    for form in forms:
        yield {name: {**extra, **batch, **form(inner, labelled)} for name, (batch, labelled) in inputs.items()}
    if extra:  # Its targets may be of another form, or have another name.
        yield {name: {**extra, **batch} for name, (batch, _) in inputs.items()}


def _padded(model: Any, rows: int) -> tuple[Batch, Tensor]:
    """Also returns the places that may have a label. Every third row is padded on the left."""
    tokens, mask = _tokens(model, rows, _LENGTH), torch.ones(rows, _LENGTH, dtype=torch.long)
    text = model.config.get_text_config()
    for row in range(rows):
        padding = _PADDING[row % len(_PADDING)]
        mask[row, slice(padding) if row % 3 == 2 else slice(_LENGTH - padding, None)] = 0
        if type(end := getattr(text, "eos_token_id", None)) is int and end < text.vocab_size:
            tokens[row, mask[row].nonzero().max()] = end  # Some heads pool it.
    pad = getattr(text, "pad_token_id", None) or 0
    tokens = tokens.masked_fill(mask == 0, pad if 0 <= pad < text.vocab_size else 0)
    return {"input_ids": tokens, "attention_mask": mask}, mask.cumsum(1) * mask > 1


def _packed(model: Any, rows: int) -> tuple[Batch, Tensor]:
    documents = (_DOCUMENTS[row % len(_DOCUMENTS)] for row in range(rows))
    positions = torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in documents])
    return {"input_ids": _tokens(model, rows, _LENGTH), "position_ids": positions}, positions > 0


def _tokens(model: Any, rows: int, length: int) -> Tensor:
    """None that stands for an image or for padding."""
    special = special_tokens(model.config.to_dict())
    plain = torch.tensor([n for n in range(model.config.get_text_config().vocab_size) if n not in special])
    return plain[torch.randint(len(plain), (rows, length))]


def _token_labels(model: Any, labelled: Tensor) -> Batch:
    shape, is_classifier = labelled.shape, embedding_of(model, "output") is None
    labels = torch.randint(model.config.num_labels, shape) if is_classifier else _tokens(model, *shape)
    return {"labels": labels.masked_fill(~labelled, IGNORED_LABEL)}


def _target_text(model: Any, labelled: Tensor) -> Batch:
    rows = len(labelled)
    is_padding = torch.arange(_TARGET_LENGTH) > 3 + (torch.arange(rows)[:, None] * 5) % 8
    return {"labels": _tokens(model, rows, _TARGET_LENGTH).masked_fill(is_padding, IGNORED_LABEL)}


def _row_labels(model: Any, labelled: Tensor) -> Batch:
    rows, classes = len(labelled), model.config.num_labels
    takes_numbers = classes == 1 or model.config.problem_type in ("regression", "multi_label_classification")
    return {"labels": torch.rand(rows, classes) if takes_numbers else torch.randint(classes, (rows,))}


def _answers(model: Any, labelled: Tensor) -> Batch:
    starts, ends = torch.multinomial(labelled.float(), 2).sort().values.unbind(1)
    return {"start_positions": starts, "end_positions": ends}
