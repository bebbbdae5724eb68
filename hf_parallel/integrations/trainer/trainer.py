"""The public Trainers."""

from typing import Any

import transformers

from hf_parallel.integrations.overrides import OVERRIDES, method_of_subclass

# Importing these fills `OVERRIDES`.
from hf_parallel.integrations.trainer import (  # noqa: F401
    callbacks,
    dataloaders,
    evaluation,
    records,
    resume,
    save,
    setup,
    throughput,
    train,
    training_step,
)
from hf_parallel.plugin import ParallelPlugin


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the argument `parallel_plugin`. Without a plugin it is the stock class.

    The layout comes from `parallel_plugin`, or else from `args.parallel_config`, or else from `HF_PARALLEL_CONFIG`.
    The model is transformed in place when the Trainer is built.
    """

    def __init__(self, *args: Any, parallel_plugin: ParallelPlugin | None = None, **kwargs: Any) -> None:
        _init(self, *args, parallel_plugin=parallel_plugin, **kwargs)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if any(kind.__module__.startswith("trl.") for kind in cls.__mro__):  # It is mixed in, with no `install()`.
            cls.__init__ = setup.taking_a_plugin(cls.__init__, is_trls=True)  # type: ignore[method-assign]


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the argument `parallel_plugin`."""


_init = method_of_subclass(Trainer, "__init__")
for _name in OVERRIDES.keys() - {"__init__"}:
    setattr(Trainer, _name, method_of_subclass(Trainer, _name))
