"""A look at the Trainer's data, for the dry runs of a model whose `forward` is the user's own. It leaves no trace."""

import copy
import pickle
import random
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from transformers.trainer_utils import RemoveColumnsCollator, has_length

from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.integrations.prepare import prepared
from hf_parallel.integrations.trainer.plugin_selection import Automatic
from hf_parallel.modeling.dry_run import FakeWeights, dry_run, example_inputs
from hf_parallel.modeling.extra_columns import Columns, showing
from hf_parallel.modeling.introspection import arguments_of, is_stock, without_adapters
from hf_parallel.modeling.packing import FLASH_ARGUMENTS
from hf_parallel.pipeline_parallel.microbatch import is_media
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.verify.ranks import as_a_trial, world

_MOST_ROWS = 4
_TRIAL = {"rows": 2, "source": 7, "target": 4}
_MADE_UP = ("input_ids", "attention_mask", "decoder_input_ids", "position_ids", *FLASH_ARGUMENTS)
_GENERATORS = random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator


def showing_columns(trainer: Any, model: Any) -> AbstractContextManager[None]:
    """All ranks call this. They get the first one's columns, as they must all decide alike."""
    inner, plugin = without_adapters(model), trainer.parallel_plugin
    has_dry_runs = isinstance(plugin, Automatic) or ParallelDims.of(plugin).size("model_parallel", "ep") > 1
    if not has_dry_runs or prepared(model) or is_stock(inner):
        return nullcontext()
    columns, ranks = None, world()
    if ranks.rank == 0:
        # The script's own code may raise anything. A dry run that then lacks a column says so.
        with as_a_trial(trainer.args.device), suppress(Exception):
            columns = pickle.loads(pickle.dumps(_fitting(inner, _first_batch(trainer, inner))))
    columns = ranks.broadcast_object(columns)
    return showing(type(inner), columns) if columns else nullcontext()


def _first_batch(trainer: Any, model: Any) -> dict[str, Any]:
    """As the Trainer's loader would make it, which does not exist yet."""
    given, args = {**vars(trainer), **trainer._parallel_notes.given}, trainer.args
    for_evaluation = given.get("eval_dataset")
    datasets = [given.get("train_dataset")]
    datasets += for_evaluation.values() if isinstance(for_evaluation, dict) else [for_evaluation]
    rows = min(args.per_device_train_batch_size, _MOST_ROWS)
    samples = next(filter(None, (_first_samples(dataset, rows) for dataset in datasets)))

    collator, processor = _stand_in(given.get("data_collator")), given.get("processing_class")
    if collator is None:
        pads = isinstance(processor, transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor)
        collator = transformers.DataCollatorWithPadding(processor) if pads else transformers.default_data_collator
    if args.remove_unused_columns:
        collator = RemoveColumnsCollator(
            collator, [*arguments_of(model), "label", "label_ids", *(args.label_names or ())]
        )
    return map_tensors(Tensor.cpu, dict(collator(samples)))


def _first_samples(dataset: Any, rows: int) -> list[Any]:
    """A stream not from `datasets` is left alone, as it may not start again."""
    if not isinstance(dataset, IterableDataset) and has_length(dataset):
        dataset = _stand_in(dataset)
        return [copy.deepcopy(dataset[at]) for at in range(min(rows, len(dataset)))]  # A collator may change them.
    return list(islice(dataset, rows)) if type(dataset).__module__.startswith("datasets.") else []


def _stand_in(owner: Any) -> Any:
    """A shallow copy of a dataset or collator, with copies of the random generators that it keeps."""
    twin = copy.copy(owner)
    for name, value in vars(twin).items() if twin is not owner and hasattr(twin, "__dict__") else ():
        if isinstance(value, _GENERATORS):
            vars(twin)[name] = copy.deepcopy(value)
        elif isinstance(value, Dataset):
            vars(twin)[name] = _stand_in(value)
    return twin


def _fitting(model: Any, batch: Mapping[str, Any]) -> Columns | None:
    """The reading of the batch's columns with which the model runs. If none does, it may run without them."""
    accepted = arguments_of(model)
    required = {name for name, argument in accepted.items() if argument.default is argument.empty}
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values())
    # Images would not match the made-up tokens, and a tower is known by not running on text.
    names = [name for name in batch if (takes_any or name in accepted) and not is_media(name) and name not in _MADE_UP]
    names += [name for name in batch if name in required and name not in example_inputs(model, **_TRIAL)]
    main = batch.get("input_ids", batch.get("pixel_values", batch.get("input_features")))
    targets = batch.get("decoder_input_ids", batch.get("labels")) if "decoder_input_ids" in accepted else None
    source = main.shape[1] if "input_ids" in batch else 0
    columns = Columns({name: batch[name] for name in names}, len(main), source, _length_of(targets))
    if (reading := next(filter(partial(_runs, model), columns.readings()), None)) is None:
        return columns if required & {*names} else None
    # The planner counts the loss itself, and cannot run every one.
    fewer = (replace(reading, optional=frozenset(left_out) - required) for left_out in (names, ["labels"]))
    return next(filter(partial(_runs, model), fewer), reading)


def _runs(model: Any, columns: Columns) -> bool:
    with showing(type(model), columns), suppress(Exception):
        dry_run(model, example_inputs(model, **_TRIAL), FakeWeights(model), training=True)
        return True
    return False


def _length_of(targets: Any) -> int | None:
    return targets.shape[1] if getattr(targets, "ndim", 0) == 2 else None
