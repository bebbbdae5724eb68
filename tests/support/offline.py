"""Importing bitsandbytes before PEFT does. On some CPUs it would ask the Hub for a kernel."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec

import torch

if find_spec("bitsandbytes") and torch.version.cuda is None:  # With CUDA its import would spoil a later fork.
    logging.getLogger("bitsandbytes.backends.cpu.ops").disabled = True  # It would say that it found none.
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
