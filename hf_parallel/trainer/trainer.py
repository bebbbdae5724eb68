"""The public Trainers."""

import transformers

from hf_parallel.trainer.resuming import Resuming


class Trainer(Resuming):
    """`transformers.Trainer`, with the argument `parallel_plugin`. Without a plugin it is the stock class.

    The plugin is the first that is given of `parallel_plugin`, `args.parallel_config` and `HF_PARALLEL_CONFIG`.
    The model is transformed in place when the Trainer is built.
    """


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the argument `parallel_plugin`."""
