"""What the pool's fork server loads, so that no rank has to."""

import gc
from importlib import import_module

from transformers import CONFIG_MAPPING, MODEL_MAPPING
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from hf_parallel.ops import linear
from tests.support import models

for name in (
    "hf_parallel.integrations.trainer.trainer",
    "datasets",
    "tests.support.offline",
    "peft",
    "pytest",
    "tests.support.parity",
    "tests.support.pool",
    "trl.trainer.grpo_trainer",
):
    import_module(name)
for family in models.CONFIGS:
    MODEL_MAPPING[CONFIG_MAPPING[family]]
get_checkpoint_conversion_mapping("llama")  # The first call compiles a thousand patterns.

linear.LEAST_BYTES.update(cpu=0, accelerator=0)  # Tiny models stand for large ones.

gc.freeze()  # A rank's first garbage collection would otherwise copy every page of all this.
