"""What flows into each block of a model, found by following every tensor through a dry run.

A block's results are the tensors that it returns, then the router logits that it records. Whatever a block is given
derives from parameters and from the results of earlier blocks. Those parameters go on its stage, and those results are
what must cross the boundaries in between.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.modeling.dry_run import EndOfDryRun, FakeWeights, dry_run, example_inputs
from hf_parallel.modeling.extra_columns import extra_columns
from hf_parallel.modeling.introspection import arguments_of, embedding_of, is_stock
from hf_parallel.modeling.router_logits import recorded_router_logits
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.utils.torch_function import changes_in_place, function_name

Result = tuple[int, int]  # the place of a block, and the number of one of its results
Shape = tuple[int | str, ...]  # each size is fixed, or names one of the batch's extents
# Two batches, in which every extent changes in its own way.
_TRIALS = ({"rows": 1, "source": 5, "target": 5}, {"rows": 2, "source": 7, "target": 4})
_INSIDE = -1  # in place of the number of a result: any other tensor that the block made
# The text and image features that a multimodal model gives its text model. Only the first stage computes them.
EMBEDDED: Result = (0, -2)
_READ_ONLY_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module
    stack: nn.ModuleList
    returns: Any  # what it returns, with empty tensors
    results: list[Shape | None]  # None where the shape does not follow from the batch's
    takes: Shape | None  # its hidden states


@dataclass(frozen=True)
class Dataflow:
    """Users are named by the place of a block. One past the last is whatever follows the blocks."""

    blocks: list[Block]  # in the order in which they run
    towers: list[nn.Module]  # blocks that text alone does not run: those of a vision or audio tower
    users: Mapping[str, set[int]]  # of each parameter, by name
    last_user: Mapping[Result, int]
    obstacles: Mapping[int, str]  # why no stage can start at a place
    text_model: nn.Module | None  # if a later block needs what it is given, as Gemma 4's do

    def crossing(self, place: int) -> list[Result]:
        """What a stage that starts at `place` must receive."""
        return sorted(result for result, user in self.last_user.items() if result[0] < place <= user)


def extents(rows: int, source: int, target: int) -> dict[str, int]:
    return {"rows": rows, "source": source, "target": target, "tokens": rows * source, "target tokens": rows * target}


def trace(structure: ModelStructure) -> Dataflow:
    model, names, stacks = structure.model, structure.names, structure.blocks
    if not stacks:
        raise ValueError("it has no list of blocks")
    text_model = structure.body(structure.main_stacks[0]) if structure.towers and structure.main_stacks else None
    first, second = _follow(model, list(stacks), text_model)
    order = [call.block for call in first.calls]
    if twice := next((block for block in order if order.count(block) > 1), None):
        raise ValueError(f"{names[twice]} runs more than once")

    blocks = []
    for block, one, two in zip(order, first.calls, second.calls, strict=True):
        results = [_shape(*pair) for pair in zip(one.results, two.results, strict=True)]
        blocks.append(Block(names[block], block, stacks[block], one.returns, results, _shape(one.takes, two.takes)))
    obstacles = {}
    for (maker, number), user in first.last_user.items():
        if number == _INSIDE or ((maker, number) != EMBEDDED and blocks[maker].results[number] is None):
            cause = "outside its results" if number == _INSIDE else "whose shape does not follow from the batch's"
            taker = blocks[user].name if user < len(blocks) else "the head"
            reason = f"{blocks[maker].name} hands {taker} a tensor {cause}"
            obstacles.update(dict.fromkeys(range(maker + 1, user + 1), reason))
    for place in range(_last_to_get_image_features(getattr(model, "config", None))):
        obstacles[place + 1] = f"image features are added after {blocks[place].name}, or after a later block"
    last_user = {result: user for result, user in first.last_user.items() if result[1] != _INSIDE}
    towers, text_model = (
        [block for block in stacks if block not in order],
        text_model if EMBEDDED in last_user else None,
    )
    return Dataflow(blocks, towers, dict(first.users), last_user, obstacles, text_model)


def _last_to_get_image_features(config: Any) -> int:
    """Text alone does not show them. Qwen3-VL adds them after its first blocks, and Granite 4 Vision names blocks."""
    leading = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
    named = [place for _, place in getattr(config, "deepstack_layer_map", None) or ()]
    return max([len(leading), *named, *(getattr(config, "spatial_target_layers", None) or ())])


def _follow(model: nn.Module, blocks: list[nn.Module], text_model: Any) -> tuple["_Tracer", "_Tracer"]:
    """A user's own `forward` may do more in training, or with labels: one for each token, or for each row."""
    is_own = not all(map(is_stock, model.modules()))
    lacks_labels = is_own and "labels" in arguments_of(model) and "labels" not in extra_columns(model, **_TRIALS[0])
    for label_dims in (2, 1, 0) if lacks_labels else (0,):
        inputs = [example_inputs(model, **trial) | extra_columns(model, **trial) for trial in _TRIALS]
        for batch, trial in zip(inputs, _TRIALS, strict=True) if label_dims else ():
            length = trial["target" if "decoder_input_ids" in batch else "source"]
            batch["labels"] = torch.zeros([trial["rows"], length][:label_dims], dtype=torch.long)
        first = _Tracer(model, text_model)
        try:
            first.use(
                dry_run(
                    model, inputs[0], first, [*blocks, *filter(None, [text_model])], first.run_block, training=is_own
                )
            )
            break
        except Exception:
            # A head may want inputs of another form. What it has touched by then is taken for all that it needs.
            if label_dims == 0 and (len(first.calls) < len(blocks) or first.calls[-1].returns is None):
                raise
            if label_dims == 0 and (head := embedding_of(model, "output")) is not None:  # A fused loss needs a GPU.
                first.use([first.stand_in(parameter) for parameter in head.parameters()])
    first.use(first.since_last_block)
    second = _Tracer(model, None, stop_after=len(first.calls))
    dry_run(model, inputs[1], second, blocks, second.run_block, training=is_own)
    return first, second


def _shape(one: torch.Size, two: torch.Size) -> Shape | None:
    sizes = [extents(**trial) for trial in _TRIALS]
    names = {(sizes[0][name], sizes[1][name]): name for name in sizes[0]}
    shape = [a if a == b else names.get((a, b)) for a, b in zip(one, two, strict=True)]
    return None if None in shape else tuple(size for size in shape if size is not None)


@dataclass
class _Call:
    block: nn.Module
    takes: torch.Size
    returns: Any = None
    results: list[torch.Size] = field(default_factory=list)


class _Tracer(FakeWeights):
    """Marks each tensor with the names of the parameters, and with the results, that it derives from."""

    def __init__(self, model: nn.Module, text_model: nn.Module | None, stop_after: int | None = None) -> None:
        super().__init__(model)
        self.calls: list[_Call] = []
        self.users: dict[str, set[int]] = defaultdict(set)
        self.last_user: dict[Result, int] = {}
        self.since_last_block: list[Tensor] = []  # all that was computed, whether or not it is returned
        self._text_model, self._stop_after, self._in_block = text_model, stop_after, False

    def stand_in(self, tensor: Tensor) -> Tensor:
        fake = super().stand_in(tensor)
        if fake is not tensor:
            _mark(fake, {self.names[tensor]} if tensor in self.names else _sources([tensor]))
        return fake

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, given = function_name(func), tensors_in((args, kwargs))
        if name == "scaled_dot_product_attention" and len(args) > 2:  # Only shapes matter, and a spectrogram is long.
            result = torch.zeros(*args[0].shape[:-1], args[2].shape[-1])
        else:
            result = super().call(func, args, kwargs)
        made = [tensor for tensor in tensors_in(result) if not any(tensor is other for other in given)]
        if changes_in_place(func):
            made += [tensor for target in given[:1] for tensor in (target, target._base) if tensor is not None]
        if name.startswith("new_") or name.endswith("_like"):
            given = []
        given = given[:1] if name in _READ_ONLY_THE_FIRST else given
        if made and self._in_block:
            self.use(given)
        elif not self._in_block:
            self.since_last_block += made
        for tensor in made:
            _mark(tensor, {(len(self.calls) - 1, _INSIDE)} if self._in_block else _sources(given))
        return result

    def use(self, values: Any, *, only_given: bool = False) -> None:
        """A dict in which some blocks leave notes may be given to all, so being given a note is no use of it."""
        place = len(self.calls) - self._in_block
        for source in _sources(tensors_in(values)):
            if isinstance(source, str):
                self.users[source].add(place)
            elif source[0] < place and not (only_given and source[1] == _INSIDE):
                self.last_user[source] = place

    def run_block(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if block is self._text_model:
            if (embedded := kwargs.get("inputs_embeds")) is not None:
                self.use(embedded)
                kwargs = kwargs | {"inputs_embeds": _mark(embedded.clone(), {EMBEDDED})}
            return forward(*args, **kwargs)
        self.use((args, kwargs), only_given=True)
        place, call = len(self.calls), _Call(block, tensors_in((args, kwargs))[0].shape)
        self.calls.append(call)
        recorded = recorded_router_logits()
        known, self._in_block = len(recorded), True
        output = forward(*args, **kwargs)
        self.use(output)
        self._in_block = False

        def as_result(tensor: Tensor) -> Tensor:
            call.results.append(tensor.shape)
            return _mark(tensor.clone(), {(place, len(call.results) - 1)})

        output, recorded[known:] = map_tensors(as_result, (output, recorded[known:]))
        call.returns = map_tensors(lambda _: torch.empty(0), output)
        self.since_last_block = []
        if len(self.calls) == self._stop_after:
            raise EndOfDryRun
        return output


def _sources(tensors: Iterable[Tensor]) -> set[Any]:
    return {source for tensor in tensors for source in vars(tensor).get("_derives_from", ())}


def _mark(tensor: Tensor, sources: set[Any]) -> Tensor:
    vars(tensor)["_derives_from"] = sources
    return tensor
