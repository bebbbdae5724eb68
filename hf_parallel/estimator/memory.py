"""The peak memory of each pipeline rank in a step: weights, gradients, optimizer state and activations."""

from functools import cache, reduce
from typing import NamedTuple

import torch

from hf_parallel.distributed.mesh import Axis
from hf_parallel.estimator.optimizers import OPTIMIZERS
from hf_parallel.estimator.setting import HeadSize, Holding, Setting
from hf_parallel.estimator.stages import Bytes
from hf_parallel.ops.cross_entropy import Logits
from hf_parallel.pipeline_parallel.schedules import SCHEDULES

_WHOLE_COPIES = 3  # of a matrix on the rank that updates it whole: itself, its gradient and its update
_WIDEST_GRADIENTS = 2  # of a block's widest activation that are alive at once in its backward pass
_BYTES_PER_LOGIT = 12  # of a chunk: the logits, their log-softmax, and the last chunk's gradient
_GATHERED_BLOCKS = 3  # under FSDP: one in use, the next, and the buffer in which that arrives
_UNREDUCED_BLOCKS = 2  # a block's whole gradients, and the buffer in which the last one's leave


class Memory(NamedTuple):
    """In bytes. The peak is their sum, less the gradients that do not exist yet when activations are fullest."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # whole weights under FSDP, their copies under autocast, and temporaries
    peak: int


class _State(NamedTuple):
    """What a rank holds for its parameters."""

    weights: int
    gradients: int
    optimizer: int
    gathered: float  # whole weights that FSDP holds throughout
    in_transit: float  # blocks that FSDP is all-gathering and reduce-scattering
    ends_in_transit: int  # the gradients of what lies outside the blocks, which leave at another time
    temporary: int  # the largest gradient or copy of a weight, of which there is one at a time
    whole: Bytes  # before FSDP

    def plus(self, other: "_State") -> "_State":
        return _State(
            self.weights + other.weights,
            self.gradients + other.gradients,
            self.optimizer + other.optimizer,
            self.gathered + other.gathered,
            self.in_transit + other.in_transit,
            self.ends_in_transit + other.ends_in_transit,
            max(self.temporary, other.temporary),
            Bytes(self.whole.all + other.whole.all, self.whole.trained + other.whole.trained),
        )


class _Load(NamedTuple):
    """What a stage holds."""

    activations: float  # for each micro-batch in flight
    copies: float  # of weights, likewise
    halfway: float  # in place of the activations, for each one between the halves of its backward pass
    sent: float  # until the step ends
    working: float  # while it computes


def memory_of(setting: Setting, rank: int) -> Memory:
    moments = setting.bubble.moments[rank]
    state = reduce(_State.plus, [_state(setting, holding) for holding in setting.holdings[rank]])
    loads = {stage: _load(setting, stage, state) for stage in moments[0]}
    sent = sum(load.sent for load in loads.values())
    buffers = state.gathered + max(load.working for load in loads.values())

    candidates = []
    for moment in moments:
        activations, copies, made = sent, buffers, 0.0
        for stage, (batches, halfway, has_gradients) in moment.items():
            activations += (batches - halfway) * loads[stage].activations + halfway * loads[stage].halfway
            copies += batches * loads[stage].copies
            made += has_gradients * state.gradients / len(moment)
        candidates.append((made, activations, copies))
    if OPTIMIZERS[setting.job.optimizer].takes_whole_matrices:  # Its step may be the fullest moment.
        largest = max(holding.share.largest_whole for holding in setting.holdings[rank])
        candidates.append((state.gradients, 0, _WHOLE_COPIES * largest))
    made, activations, copies = max(candidates, key=sum)
    peak = state.weights + made + state.optimizer + activations + copies
    return Memory(state.weights, state.gradients, state.optimizer, round(activations), round(copies), round(peak))


def _state(setting: Setting, holding: Holding) -> _State:
    share, shards = holding.share, holding.fsdp.size
    stored = share.sharded(shards) if shards > 1 else share.whole
    optimizer = share.optimizer * stored.trained * shards // (max(share.whole.trained, 1) * setting.updaters(holding))
    dequantized = share.largest_quantized * setting.itemsize
    state = _State(stored.all, stored.trained, optimizer, 0, 0, 0, max(share.largest, dequantized), share.whole)
    if shards == 1:
        return state
    unreduced = _UNREDUCED_BLOCKS * setting.widening * share.block.trained
    if setting.config.pp_size > 1:  # FSDP keeps the weights unsharded throughout a step.
        state = state._replace(gathered=setting.gathered(share))
        if setting.config.shard_optimizer:  # It reduce-scatters the blocks' gradients in each pass, and else once.
            return state._replace(
                gradients=stored.trained + setting.widening * share.ends.trained, in_transit=unreduced
            )
        return state._replace(gradients=setting.widening * share.whole.trained)
    blocks = _GATHERED_BLOCKS * setting.narrowing * share.block.all + unreduced
    gathered = share.ends.all - share.idle_end
    return state._replace(gathered=gathered, in_transit=blocks, ends_in_transit=share.ends.all, temporary=dequantized)


def _load(setting: Setting, number: int, state: _State) -> _Load:
    stage, recomputation, config = setting.stages[number], setting.recomputations[number], setting.config
    blocks, largest, ends = stage.blocks, stage.largest, stage.ends
    whole_rows = -(-setting.batching.per_device // setting.chunks)
    rows, end_rows = whole_rows * setting.in_blocks, whole_rows * setting.in_ends

    activations = end_rows * ends.kept + rows * recomputation.kept
    copies = ends.casts + (1 - recomputation.checkpointed) * blocks.casts
    working = rows * (_WIDEST_GRADIENTS * recomputation.widest + recomputation.working)
    working += max(state.in_transit, state.ends_in_transit) + state.temporary
    if recomputation.checkpointed:
        # Autocast caches its copies of trained weights until the forward pass ends.
        cached = recomputation.checkpointed * blocks.casts * state.whole.trained / max(state.whole.all, 1)
        working = max(working + largest.casts, cached)
    if head := setting.head_of(number):
        tokens = round(rows * setting.job.seq_len)
        # The loss finds its gradients at once, in fp32.
        activations += 4 * tokens * head.features
        copies += 4 * head.rows * min(tokens, head.features) * head.trained
        logits = _chunk(head, tokens, setting.cluster.device.is_cpu) * head.rows
        cast = head.rows * head.features * setting.itemsize * (setting.itemsize != head.dtype.itemsize)
        working = max(working, _BYTES_PER_LOGIT * logits + cast)

    boundary, sent = rows * stage.boundary * (config.pp_size > 1), 0.0
    if config.pp_size > 1 and SCHEDULES[config.pp_schedule].stages_per_rank > 1:
        # These schedules wait for their sends, and so free them, only at the end.
        sent, boundary = setting.count * boundary * _neighbours(setting, number), 0
    return _Load(activations + boundary, copies, rows * blocks.joints, sent, working)


def _neighbours(setting: Setting, number: int) -> int:
    around = setting.stages[max(number - 1, 0) : number + 2]
    return sum(stage.rank != setting.stages[number].rank for stage in around)


@cache
def _chunk(head: HeadSize, tokens: int, on_cpu: bool) -> int:
    nothing = torch.empty(0, device="cpu" if on_cpu else "meta")
    first = next(Logits(nothing, nothing, None, head.dtype, Axis(), [range(head.rows)]).chunks(max(tokens, 1)))
    return min(first.stop, tokens)
