"""The time of a step, and each rank's traffic along each axis."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hf_parallel.estimator.block_profile import Part
from hf_parallel.estimator.context import exchange_for
from hf_parallel.estimator.hardware import HOST_RATE
from hf_parallel.estimator.mixers import Attending
from hf_parallel.estimator.recomputation import Recomputation
from hf_parallel.estimator.setting import Holding, Setting
from hf_parallel.estimator.stages import Stage

# How often the memory of a trained parameter is read or written:
_UPDATE_PASSES = 10  # by the norm, clipping and the optimizer
_ACCUMULATION_PASSES = 1  # beyond the product's own, to add a micro-batch's gradient
_COPY_PASSES = 2  # and that of any parameter, to copy it into FSDP's buffer or out
_LOGIT_PASSES = 8  # and that of a logit, by the loss
_BACKWARD = 2  # the operations of a backward pass and the bytes that they touch, over those of the forward pass
_FUSED_PASSES = 2  # Compiled, the other operations of a block write what its backward pass needs, and read as much.
_GLOO_HALVES = 2  # Over gloo, an all-gather or a reduce-scatter takes about as long as a whole all-reduce.
_RING_OPERATIONS = 20  # in one step of ring attention, or around one all-to-all


class Traffic(NamedTuple):
    """Bytes that a rank sends in a step."""

    tensor: float
    context: float
    pipeline: float
    expert: float
    data: float


class Speed(NamedTuple):
    seconds: float
    bubble: float  # the share of a step in which a pipeline rank waits for the others, on average
    traffic: Traffic  # of the rank that sends most


class _Transfer(NamedTuple):
    sent: float = 0
    seconds: float = 0


def speed_of(setting: Setting) -> Speed:
    busy, sent = [0.0] * len(setting.shares), [[0.0] * len(Traffic._fields) for _ in setting.shares]
    for number, (stage, work) in enumerate(zip(setting.stages, setting.recomputations, strict=True)):
        transfers = [_tensor(setting, work), _context(setting, work), _pipeline(setting, stage), _expert(setting, work)]
        busy[stage.rank] += setting.count * (_computing(setting, number) + sum(t.seconds for t in transfers))
        for axis, transfer in enumerate(transfers):
            sent[stage.rank][axis] += setting.count * transfer.sent

    device, after = setting.cluster.device, []
    for rank, holdings in enumerate(setting.holdings):
        busy[rank] += (sum(_moved(setting, each) for each in holdings) + _cast(setting, rank)) / device.memory_rate
        during, at_the_end = _data(setting, holdings)
        busy[rank] = _together(setting, busy[rank], during.seconds)
        updated = sum(_UPDATE_PASSES * each.share.whole.trained / setting.updaters(each) for each in holdings)
        after.append(at_the_end.seconds + updated / device.memory_rate)
        sent[rank][-1] = during.sent + at_the_end.sent
    passes_time = max(busy) * setting.bubble.stretch
    return Speed(passes_time + max(after), 1 - sum(busy) / len(busy) / passes_time, Traffic(*max(sent, key=sum)))


def _together(setting: Setting, first: float, second: float) -> float:
    """The time of two things that an accelerator does at once."""
    return first + second if setting.cluster.device.is_cpu else max(first, second)


def _rows(setting: Setting) -> float:
    return setting.batching.per_device / setting.chunks


def _flop_rate(setting: Setting) -> float:
    return setting.cluster.device.half_flops if setting.itemsize == 2 else setting.cluster.device.flops


def _reads(setting: Setting) -> float:
    """How often a micro-batch goes through the weights, but for their own gradients."""
    return 2 + max(work.repeats for work in setting.recomputations)


def _moved(setting: Setting, holding: Holding) -> float:
    """The bytes of weights and gradients that a step reads and writes, however short its micro-batches are."""
    whole, shards, count = holding.share.whole, holding.fsdp.size, setting.count
    reshards = shards > 1 and setting.config.pp_size == 1
    accumulated = (count - 1) * _ACCUMULATION_PASSES * whole.trained / (shards if reshards else 1)
    copied = count * (2 * whole.all + whole.trained) if reshards else (whole.all + whole.trained) * (shards > 1)
    # On a GPU, products read their weights while they compute.
    multiplied = count * (_reads(setting) * whole.all + whole.trained) * setting.cluster.device.is_cpu
    dequantized = count * _reads(setting) * holding.share.quantized * setting.itemsize
    return accumulated + _COPY_PASSES * copied + multiplied + dequantized


def _cast(setting: Setting, rank: int) -> float:
    """Experts keep no 16-bit copy, so each pass makes one, unless FSDP has all-gathered them in 16 bits."""
    if setting.narrowing == 1 or not setting.expert_shares or setting.groups.expert_fsdp.size > 1:
        return 0
    whole = setting.expert_shares[rank].whole
    return setting.count * (1 + setting.narrowing) * (_reads(setting) * whole.all + whole.trained)


def _halved(setting: Setting, rate: float) -> float:
    """The rate of the two halves of an all-reduce, when each is called on its own."""
    return rate / _GLOO_HALVES if setting.cluster.device.is_cpu else rate


def _computing(setting: Setting, number: int) -> float:
    stage, device, config = setting.stages[number], setting.cluster.device, setting.config
    work, flops, touched, operations = setting.recomputations[number], 0.0, 0.0, 0.0
    once, again = (_fused(part) if setting.job.is_compiled else part for part in (work.once, work.again))
    passes = (once, setting.in_blocks, True), (again, setting.in_blocks, False), (stage.ends, setting.in_ends, True)
    for part, fraction, with_backward in passes:
        rows, times = _rows(setting) * fraction, 1 + _BACKWARD * with_backward
        flops += rows * (part.forward + (part.to_inputs + part.to_weights) * with_backward)
        touched += times * (rows * part.touched + part.casts + part.recasts)
        operations += times * part.operations
    if head := setting.head_of(number):
        tokens = _rows(setting) * setting.in_blocks * setting.job.seq_len
        flops, touched = flops + head.flops(tokens), touched + _LOGIT_PASSES * 4 * tokens * head.rows
    if config.cp_size > 1:
        rings = sum(_attentions(stage).values()) * (config.cp_method == "ring")
        steps = config.cp_size * rings + 2 * (stage.mixings.total() - rings)
        operations += (2 + work.attentions_again) * steps * _RING_OPERATIONS
    offloading = 2 * _rows(setting) * setting.in_blocks * work.offloaded / HOST_RATE  # Computing waits for it.
    seconds = flops / _flop_rate(setting) + touched / device.memory_rate + offloading
    return _together(setting, seconds, operations * device.launch)


def _fused(part: Part) -> Part:
    return part._replace(touched=min(part.touched, _FUSED_PASSES * (part.kept + part.remade)))


def _transfer(setting: Setting, sent: float, hops: float, rate: float) -> _Transfer:
    return _Transfer(sent, sent / rate + hops * setting.cluster.device.latency)


def _tensor(setting: Setting, work: Recomputation) -> _Transfer:
    """A backward pass sends what the forward pass did."""
    blocks, again, ends = work.once, work.again, work.stage.ends
    sent = _rows(setting) * (
        (2 * blocks.sent + again.sent + blocks.resent) * setting.in_blocks + 2 * ends.sent * setting.in_ends
    )
    rate = setting.cluster.device.link_rate
    rate = _halved(setting, rate) if setting.config.splits_tokens else rate
    return _transfer(setting, sent, 2 * blocks.hops + again.hops + 2 * ends.hops, rate)


def _context(setting: Setting, work: Recomputation) -> _Transfer:
    config, stage, passes = setting.config, work.stage, 2 + work.checkpointed
    if config.cp_size == 1:
        return _Transfer()
    size, rows, tokens = config.cp_size, _rows(setting), setting.in_blocks * setting.job.seq_len
    sent = hops = 0.0
    for mixing, calls in stage.mixings.items():
        if config.cp_method == "ulysses" or not isinstance(mixing, Attending):
            exchange = exchange_for(mixing, size, tokens, setting.itemsize)
            sent, hops = sent + passes * calls * rows * exchange.sent, hops + passes * calls * exchange.hops
    if not setting.splits_in_collator and stage is setting.stages[-1]:  # The last block's output is all-gathered.
        whole = stage.boundary * (config.tp_size if config.splits_tokens else 1)
        sent, hops = sent + 2 * rows * (size - 1) * setting.in_blocks * whole, hops + 2
    direct = _transfer(setting, sent, hops, setting.cluster.rate(config.tp_size, size, collective=False))
    return _in_turn([direct, _ring(setting, work)]) if config.cp_method == "ring" else direct


def _ring(setting: Setting, work: Recomputation) -> _Transfer:
    """Keys and values go round in every pass, and their gradients in fp32, while attention is computed."""
    size, stage, forwards = setting.config.cp_size, work.stage, 1 + work.attentions_again
    rows, attentions = _rows(setting) * setting.in_blocks, _attentions(stage)
    width = sum(2 * each.heads.keys * each.heads.size * calls for each, calls in attentions.items())
    sent = rows * setting.job.seq_len * width * (size - 1) * ((forwards + 1) * setting.itemsize + 4)
    rate = setting.cluster.rate(setting.config.tp_size, size)
    ring = _transfer(setting, sent, (forwards + 2) * sum(attentions.values()) * (size - 1), rate)
    attending = (forwards + _BACKWARD) * rows * stage.blocks.attention / _flop_rate(setting)
    return _Transfer(sent, _together(setting, attending, ring.seconds) - attending)


def _attentions(stage: Stage) -> dict[Attending, int]:
    return {mixing: calls for mixing, calls in stage.mixings.items() if isinstance(mixing, Attending)}


def _pipeline(setting: Setting, stage: Stage) -> _Transfer:
    pp_size, cluster = setting.config.pp_size, setting.cluster
    if pp_size == 1:
        return _Transfer()
    rate = cluster.rate(cluster.size // pp_size, pp_size, collective=False)
    sends = 2 - (stage is setting.stages[0] or stage is setting.stages[-1])
    return _transfer(setting, sends * _rows(setting) * setting.in_blocks * stage.boundary, sends, rate)


def _expert(setting: Setting, work: Recomputation) -> _Transfer:
    """In each pass tokens go to their experts and come back. Each rank of the group gets an equal parcel."""
    size, cluster, blocks = setting.config.ep_size, setting.cluster, work.once
    if size == 1:
        return _Transfer()
    device, forwards = cluster.device, 1 + work.again.dispatched / (blocks.dispatched or 1)
    parcel = (forwards + 1) * _rows(setting) * setting.in_blocks * blocks.dispatched / size
    near = math.prod(cluster.neighbours(*group) for group in setting.groups.ep)
    seconds = _together(setting, parcel * (near - 1) / device.link_rate, parcel * (size - near) / device.network_rate)
    hops = (forwards + 1 + forwards / 2) * blocks.all_to_alls  # A forward pass sends the counts ahead.
    return _Transfer(parcel * (size - 1), seconds + hops * device.latency)


def _data(setting: Setting, holdings: Sequence[Holding]) -> tuple[_Transfer, _Transfer]:
    """What is sent beside the passes, and what after them."""
    cluster, pp_size = setting.cluster, setting.config.pp_size
    all_reduce = _in_turn(_replicas(setting, holding) for holding in holdings)
    backward = _computing(setting, 0) * _BACKWARD / (1 + _BACKWARD)  # Replicas all-reduce beside the last one.
    # Under `shard_optimizer` the second half is an all-gather of weights, which has to wait for the update.
    late = all_reduce.seconds / 2 * setting.config.shard_optimizer
    all_reduce = _Transfer(all_reduce.sent, _together(setting, backward, all_reduce.seconds - late) - backward + late)
    tied = sum(share.tied / fsdp.size for share, fsdp, _ in holdings)
    last = [all_reduce, _transfer(setting, tied, 0, cluster.rate(cluster.size // pp_size, pp_size, collective=False))]
    fsdp = _in_turn(_fsdp(setting, holding) for holding in holdings)
    return (_Transfer(), _in_turn([*last, fsdp])) if pp_size > 1 else (fsdp, _in_turn(last))


def _replicas(setting: Setting, holding: Holding) -> _Transfer:
    gradients, copies = setting.widening * holding.share.whole.trained, holding.replicate.size
    all_reduced = 2 * gradients / holding.fsdp.size * (copies - 1) / copies
    rate = setting.cluster.rate(*holding.replicate)
    rate = _halved(setting, rate) if setting.config.shard_optimizer else rate
    return _transfer(setting, all_reduced, 2 * (copies - 1), rate)


def _fsdp(setting: Setting, holding: Holding) -> _Transfer:
    share, shards, pp_size = holding.share, holding.fsdp.size, setting.config.pp_size
    if shards == 1:
        return _Transfer()
    gradients, part = setting.widening * share.whole.trained, (shards - 1) / shards
    rate = _halved(setting, setting.cluster.rate(*holding.fsdp))
    hops = (shards - 1) * sum(stage.count for stage in setting.stages) / pp_size
    if pp_size > 1:  # One all-gather of the weights. Gradients are reduce-scattered once, or in each pass.
        further = (setting.count - 1) * setting.config.shard_optimizer
        gradients += further * setting.widening * (share.whole.trained - share.ends.trained)
        return _transfer(setting, part * (setting.gathered(share) + gradients), (2 + further) * hops, rate)
    sent = part * (2 * setting.gathered(share) - share.ends.all + gradients)  # Blocks are all-gathered twice.
    return _transfer(setting, setting.count * sent, setting.count * 3 * hops, rate)


def _in_turn(transfers: Iterable[_Transfer]) -> _Transfer:
    return _Transfer(*map(sum, zip(*transfers, strict=True)))
