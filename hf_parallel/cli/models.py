"""The MODEL argument of the commands, and reading its config."""

import argparse
import sys
from typing import Any


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, a model's folder, or its config.json")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def read_config(arguments: argparse.Namespace) -> Any:
    from transformers import AutoConfig

    name = arguments.model
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=arguments.trust_remote_code)
    except Exception as error:  # The Hub and the config classes raise many kinds.
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} comes with its own code. To run it, add --trust-remote-code.") from None
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot read the config of the model {name!r}: {cause}") from None
    has_own_code = any(kind.startswith("AutoModel") for kind in getattr(config, "auto_map", {}))
    if has_own_code and not arguments.trust_remote_code:
        _note(f"This is about Transformers' {config.model_type}. For the model's own code, add --trust-remote-code.")
    if getattr(config, "quantization_config", None):
        _note("This is about the model once it is dequantized.")
    return config


def _note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)
