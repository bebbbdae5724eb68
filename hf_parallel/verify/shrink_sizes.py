"""A tiny model's widths, heads and vocabulary: each size in a config shrinks by what its name says it is.

All head counts shrink by one factor, all head sizes by another, and widths by both. So ratios stay as they are, and so
do equations between sizes that only the model knows. What is sharded over ranks keeps its remainder.
"""

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from hf_parallel.verify.shrink_towers import Settings, with_small_towers

# The first pattern that is found in a name gives its kind.
_KINDS = {
    "token": r"token_(ids?|index)$|^(pad|bos|eos|unk|mask)_index$",
    "noise": r"drop|jitter",
    "heads": r"(^|_)heads(_per_layer)?$|^n_head(_kv)?$|query_group|(^|_)n_?groups$",
    "head size": r"head_?dim$|head_size$|(^|_)(d|dim)_head$|^(d_kv|kv_channels|rotary_dim|query_pre_attn_scalar)$",
    "vocabulary": r"vocab(_size|_size_per_layer_input|_size_base|_offset)?$",
    "span": r"window(_size|_len)?$|chunk_(size|length)$|^(local_attention|index_topk|floor_scale)$"
    r"|^(index_num_local_tokens|log_scaling_n_floor|rel_extent|heavily_compressed_attention)$",
    "pair": r"experts_per_tok(en)?$|^moe_(k|top_?k)$|^(top_k(_experts)?|n_group|num_expert_group)$"
    r"|^index_(block_size|topk_blocks|num_sink_tokens|compression)$",
    "pool": r"^(indexer_budget|index_pool_size)$",
    "single": r"^topk_group$",
    "experts": r"experts$|expert_num$",
    "trained length": r"^original_max_position_embeddings$",
    "length": r"^(max_(position_embeddings|seq_len|(source|target)_positions)|n_positions|n_ctx|context_length)$",
    "rank": r"rank$|state_size$|d_state$|per_layer_input$",
    "features": r"intermediate_size|ffn_(hidden_size|dim)$|(^|_)d?_?ff$|^(mlp_dim|[dn]_inner|feed_forward_size)$",
    "width": r"hidden_(size|dim)|embed(ding)?_(size|dim|proj_dim)$"
    r"|^(n_embd|d_model|dim|emb_dim|lru_width|mamba_d_ssm)$",
}
_CEILINGS = {"span": 6, "pair": 2, "single": 1, "pool": 8, "experts": 6, "trained length": 16, "rank": 12}
_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embed_dim")
_QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_LEAST_VOCABULARY, _SMALL = 80, 64


def shrink(settings: Settings, ranks: int, least_head_size: int, least_experts: int = 1) -> Settings:
    """`ranks` is the number of ranks that heads and features will be sharded over."""
    tokens = special_tokens(settings)
    large = sorted(token for token in tokens if token >= _LEAST_VOCABULARY)
    free = [token for token in range(_LEAST_VOCABULARY) if token not in tokens]
    ceilings = _CEILINGS | {"experts": max(_CEILINGS["experts"], least_experts + least_experts % 2)}  # for two groups
    renumbered = dict(zip(large, reversed(free), strict=False))
    small = _Scale(settings, ranks, least_head_size, renumbered, ceilings).of_all(settings)
    return with_small_towers(small, _first(small.get("text_config") or small, _HIDDEN))


def special_tokens(settings: Settings) -> set[int]:
    return {token for name, token in _numbers(settings, sub_configs=True) if _kind(name) == "token"}


def is_sub_config(value: Any) -> bool:
    """A tower or a text model, which has sizes of its own."""
    return isinstance(value, dict) and any(name in value for name in _HIDDEN) and bool(value.get("model_type"))


class _Scale:
    def __init__(
        self,
        settings: Settings,
        ranks: int,
        least_head_size: int,
        tokens: Mapping[int, int],
        ceilings: Mapping[str, int],
    ) -> None:
        self._ranks, self._least_head_size, self._tokens, self._ceilings = ranks, least_head_size, tokens, ceilings
        numbers = [(_kind(name), n) for name, n in _numbers(settings) if n > 1 or name == "num_key_value_heads"]
        groups = math.gcd(*(value for kind, value in numbers if kind == "heads")) or 1
        self._hidden = hidden = _first(settings, _HIDDEN)
        self._queries = _first(settings, _QUERY_HEADS)
        least = max(ranks, 4 if groups == self._queries else 2)
        self._heads = Fraction(_congruent(groups, least, ranks), groups)
        if groups == 1 and not self._queries and hidden > _SMALL:  # It has no heads to drop.
            self._heads = Fraction(_SMALL, hidden)

        self._head_size = _first(settings, ("head_dim", "d_kv")) or hidden // (self._queries or hidden // 16 or 1)
        sizes = [self._head_size, *(value for kind, value in numbers if kind == "head size")]
        sizes += [int(self._head_size * share) // 2 * 2 for share in _rotary_shares(settings)]
        # Rotary embeddings need even sizes.
        halves = math.gcd(*sizes) // 2
        fitting = (n for n in range(halves, 0, -1) if halves % n == 0 and self._head_size >= n * least_head_size)
        self._sizes = Fraction(1, next(fitting, 1))

    def of_all(self, settings: Settings) -> Settings:
        return {name: self._of(str(name), value) for name, value in settings.items()}

    def _of(self, name: str, value: Any) -> Any:
        if is_sub_config(value):
            return _Scale(value, self._ranks, self._least_head_size, self._tokens, self._ceilings).of_all(value)
        if name == "vocabulary_map" and value:  # Words that are not special may share a number.
            return {word: self._tokens.get(number, number % _LEAST_VOCABULARY) for word, number in value.items()}
        if isinstance(value, dict):
            return value if name in ("id2label", "label2id") else self.of_all(value)
        if isinstance(value, list | tuple):
            return self._of_list(name, list(value))
        if _kind(name) == "noise" and type(value) is float:
            return 0.0
        return self._of_number(name, value) if type(value) is int and value > 1 else value

    def _of_list(self, name: str, values: list[Any]) -> list[Any]:
        if name in ("short_factor", "long_factor"):  # one for each rotary frequency
            return values[:: self._sizes.denominator]
        if name == "mrope_section":
            later = [int(section * self._sizes) for section in values[1:]]
            return [int(sum(values) * self._sizes) - sum(later), *later]
        return [self._of(name, value) for value in values]

    def _of_number(self, name: str, value: int) -> int:
        match _kind(name) or ("width" if value == self._hidden > _SMALL else None):
            case "token":
                return self._tokens.get(value, value)
            case "length":
                return _SMALL
            case "heads":
                return int(value * self._heads)
            case "head size":
                return int(value * self._sizes)
            case "width":
                return min(value, self._width(value))
            case "features":  # Grouped matrix products want rows of whole 16-byte words.
                return _congruent(value, 8 * max(self._ranks, 5), math.lcm(self._ranks, 8))
            case "vocabulary":
                return _congruent(value, max(_LEAST_VOCABULARY, self._ranks), self._ranks)
            case kind:
                return min(value, self._ceilings.get(kind or "", value))

    def _width(self, value: int) -> int:
        exact, queries = value * self._heads * self._sizes, int(self._queries * self._heads) or 1
        fills_heads = value == self._queries * self._head_size
        step = math.lcm(4, queries if self._queries and value % self._queries == 0 else 1)
        return int(exact) if fills_heads else max(math.ceil(exact / step) * step, 8)


def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), None)


def _congruent(value: int, least: int, modulus: int) -> int:
    """The smallest number from `least` on that leaves the remainder of `value`, and no more than `value`."""
    return min(value, least + (value - least) % modulus)


def _first(settings: Settings, names: tuple[str, ...]) -> int:
    return next((settings[name] for name in names if type(settings.get(name)) is int), 0)


def _numbers(settings: Settings, *, sub_configs: bool = False) -> Iterator[tuple[str, int]]:
    for name, value in settings.items():
        if isinstance(value, dict) and (sub_configs or not is_sub_config(value)):
            yield from _numbers(value, sub_configs=sub_configs) if name not in ("label2id", "vocabulary_map") else ()
        for entry in value if isinstance(value, list | tuple) else [value]:
            if type(entry) is int:
                yield str(name), entry


def _rotary_shares(settings: Settings) -> Iterator[float]:
    for name, value in settings.items():
        if name in ("partial_rotary_factor", "rotary_pct") and value:
            yield value
        elif isinstance(value, dict) and not is_sub_config(value):
            yield from _rotary_shares(value)
