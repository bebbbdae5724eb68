"""A tiny model's depth: one block of each kind that its config describes, and those that a plan names."""

import re
from collections.abc import Collection
from typing import Any

from hf_parallel.verify.shrink_sizes import Settings, is_sub_config

_DEPTH = r"^(num_hidden_layers|num_layers|n_layers?|(num_)?(de|en)coder_layers|num_blocks|depth|num_layers_per_stack)$"
_NUMBERS_OF_BLOCKS = r"_(layers|layer_ids|idxs|indexes|indices)$"
_LEADING_BLOCKS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers", "moe_layer_start_index")
_TRAILING_BLOCKS = ("num_kv_shared_layers",)
_MOST_KINDS = 8


def depth_of(settings: Settings) -> int:
    """Of the language model, if there are several."""
    return max(_depths(_text(settings)).values(), default=0)


def blocks_to_keep(settings: Settings, least: int, named: Collection[int] = ()) -> list[int]:
    """The numbers of at least `least` blocks, if there are so many."""
    text, depth = _text(settings), depth_of(settings)
    firsts: dict[str, int] = {}
    for block in range(depth):
        firsts.setdefault(str([_said_of(block, name, value, depth) for name, value in text.items()]), block)
    kept = {*list(firsts.values())[:_MOST_KINDS], *(block for block in named if block < depth)}
    kept |= {depth - 1} if text.get("layer_types") else set()  # Some configs insist on the kind of the last.
    others = [block for block in range(depth) if block not in kept]
    return sorted([*kept, *others[: max(least - len(kept), 0)]])


def thin(settings: Settings, kept: list[int]) -> Settings:
    """With only the blocks `kept` in the language model, and no more than that in any other stack."""
    depths, text = _depths(settings), _text(settings)
    depth = max(depths.values(), default=0)
    mine = kept if text is settings else list(range(min(depth, len(kept))))

    def thinned(name: str, value: Any) -> Any:
        if is_sub_config(value):
            return thin(value, kept if value is text else blocks_to_keep(value, 2))
        if len(mine) == depth:
            return value
        if name in depths:
            return min(value, len(mine))
        if _lists_numbers(name, value, depth):
            return [mine.index(block) for block in value if block in mine]
        if isinstance(value, list) and len(value) == depth:
            return [value[block] for block in mine]
        if name == "per_layer_config" and value:
            return {mine.index(int(block)): changes for block, changes in value.items() if int(block) in mine}
        if name in (*_LEADING_BLOCKS, *_TRAILING_BLOCKS) and value:
            return sum(_said_of(block, name, value, depth) for block in mine)
        return value

    return {name: thinned(name, value) for name, value in settings.items()}


def _said_of(block: int, name: str, value: Any, depth: int) -> Any:
    """What one setting says of one block."""
    if _lists_numbers(name, value, depth):
        return block in value
    if isinstance(value, list) and len(value) == depth:
        return value[block]
    if name == "per_layer_config" and value:
        return next((changes for number, changes in value.items() if int(number) == block), None)
    if name in (*_LEADING_BLOCKS, *_TRAILING_BLOCKS) and value:
        return block < value if name in _LEADING_BLOCKS else block >= depth - value
    return None


def _lists_numbers(name: str, value: Any, depth: int) -> bool:
    """As opposed to having an entry for each block."""
    is_named_so = isinstance(value, list) and re.search(_NUMBERS_OF_BLOCKS, name) is not None
    return is_named_so and all(type(n) is int for n in value) and (len(value) != depth or len({*value}) == depth > 2)


def _depths(settings: Settings) -> dict[str, int]:
    return {name: value for name, value in settings.items() if re.search(_DEPTH, name) and type(value) is int}


def _text(settings: Settings) -> Settings:
    return settings["text_config"] if is_sub_config(settings.get("text_config")) else settings
