"""The time of a step, and each rank's traffic along each axis."""

from typing import NamedTuple

from hf_parallel.distributed.head_sharding import Heads
from hf_parallel.estimator.setting import Setting
from hf_parallel.estimator.stages import Share, Stage

# How often the memory of a trained parameter is read or written:
_UPDATE_PASSES = 10  # by the norm, clipping and AdamW
_ACCUMULATION_PASSES = 1  # beyond the product's own, to add a micro-batch's gradient
_COPY_PASSES = 2  # and that of any parameter, to copy it into FSDP's buffer or out
_LOGIT_PASSES = 8  # and that of a logit, by the loss
_BACKWARD = 2  # the operations of a backward pass and the bytes that they touch, over those of the forward pass
_GLOO_HALVES = 2  # Over gloo, an all-gather or a reduce-scatter takes about as long as a whole all-reduce.
_RING_OPERATIONS = 20  # in one step of ring attention


class Traffic(NamedTuple):
    """Bytes that a rank sends in a step."""

    tensor: float
    context: float
    pipeline: float
    data: float


class Speed(NamedTuple):
    seconds: float
    bubble: float  # the share of a step in which a pipeline rank waits for the others, on average
    traffic: Traffic  # of the rank that sends most


class _Transfer(NamedTuple):
    sent: float = 0
    seconds: float = 0


def speed_of(setting: Setting) -> Speed:
    busy, sent = [0.0] * len(setting.shares), [[0.0] * 4 for _ in setting.shares]
    for number, stage in enumerate(setting.stages):
        transfers = _tensor(setting, stage), _context(setting, stage), _pipeline(setting, stage)
        busy[stage.rank] += setting.count * (_computing(setting, number) + sum(t.seconds for t in transfers))
        for axis, transfer in enumerate(transfers):
            sent[stage.rank][axis] += setting.count * transfer.sent

    device, after = setting.cluster.device, []
    for rank, share in enumerate(setting.shares):
        busy[rank] += _moved(setting, share) / device.memory_rate
        during, at_the_end = _data(setting, share)
        busy[rank] = _together(setting, busy[rank], during.seconds)
        after.append(at_the_end.seconds + _UPDATE_PASSES * share.whole.trained / setting.shards / device.memory_rate)
        sent[rank][3] = during.sent + at_the_end.sent
    passes_time = max(busy) * setting.bubble.stretch
    return Speed(passes_time + max(after), 1 - sum(busy) / len(busy) / passes_time, Traffic(*max(sent, key=sum)))


def _together(setting: Setting, first: float, second: float) -> float:
    """The time of two things that an accelerator does at once."""
    return first + second if setting.cluster.device.is_cpu else max(first, second)


def _rows(setting: Setting) -> float:
    return setting.batching.per_device / setting.chunks


def _flop_rate(setting: Setting) -> float:
    return setting.cluster.device.half_flops if setting.itemsize == 2 else setting.cluster.device.flops


def _moved(setting: Setting, share: Share) -> float:
    """The bytes of weights and gradients that a step reads and writes, however short its micro-batches are."""
    whole, count = share.whole, setting.count
    reshards = setting.shards > 1 and setting.config.pp_size == 1
    accumulated = (count - 1) * _ACCUMULATION_PASSES * whole.trained / (setting.shards if reshards else 1)
    copied = count * (2 * whole.all + whole.trained) if reshards else (whole.all + whole.trained) * (setting.shards > 1)
    # On a GPU, products read their weights while they compute.
    multiplied = count * ((2 + setting.job.recomputes) * whole.all + whole.trained) * setting.cluster.device.is_cpu
    return accumulated + _COPY_PASSES * copied + multiplied


def _halved(setting: Setting, rate: float) -> float:
    """The rate of the two halves of an all-reduce, when each is called on its own."""
    return rate / _GLOO_HALVES if setting.cluster.device.is_cpu else rate


def _computing(setting: Setting, number: int) -> float:
    stage, device, config = setting.stages[number], setting.cluster.device, setting.config
    flops = touched = operations = 0.0
    blocks, ends = (stage.blocks, setting.in_blocks, 1 + setting.job.recomputes), (stage.ends, setting.in_ends, 1)
    for part, fraction, forwards in (blocks, ends):
        rows = _rows(setting) * fraction
        flops += rows * (forwards * part.forward + part.to_inputs + part.to_weights)
        touched += (forwards + _BACKWARD) * (rows * part.touched + part.casts + part.recasts)
        operations += (forwards + _BACKWARD) * part.operations
    if head := setting.head_of(number):
        tokens = _rows(setting) * setting.in_ends * setting.job.seq_len
        flops, touched = flops + head.flops(tokens), touched + _LOGIT_PASSES * 4 * tokens * head.rows
    if config.cp_size > 1:
        steps = config.cp_size if config.cp_method == "ring" else 2
        operations += (2 + setting.job.recomputes) * stage.count * steps * _RING_OPERATIONS
    return _together(setting, flops / _flop_rate(setting) + touched / device.memory_rate, operations * device.launch)


def _transfer(setting: Setting, sent: float, hops: float, rate: float) -> _Transfer:
    return _Transfer(sent, sent / rate + hops * setting.cluster.device.latency)


def _tensor(setting: Setting, stage: Stage) -> _Transfer:
    """A backward pass sends what the forward pass did."""
    passes, blocks, ends = 2 + setting.job.recomputes, stage.blocks, stage.ends
    sent = _rows(setting) * (
        (passes * blocks.sent + blocks.resent) * setting.in_blocks + 2 * ends.sent * setting.in_ends
    )
    rate = setting.cluster.device.link_rate
    rate = _halved(setting, rate) if setting.config.splits_tokens else rate
    return _transfer(setting, sent, passes * blocks.hops + 2 * ends.hops, rate)


def _context(setting: Setting, stage: Stage) -> _Transfer:
    config, heads, forwards = setting.config, setting.heads, 1 + setting.job.recomputes
    if config.cp_size == 1 or heads is None:
        return _Transfer()
    size, rows = config.cp_size, _rows(setting) * setting.in_blocks
    per_head = stage.count * rows * setting.job.seq_len * heads.head_size
    if config.cp_method == "ulysses":
        theirs = Heads(len(heads.queries), len(heads.keys), heads.head_size).shares(size)[0]
        parcel = 2 * (len(theirs.queries) + len(theirs.keys)) * per_head * setting.itemsize
        rate = setting.cluster.rate(config.tp_size, size, collective=False)
        return _transfer(setting, (forwards + 1) * (size - 1) * parcel, (forwards + 1) * 2 * stage.count, rate)
    # Keys and values go round in every pass, and their gradients in fp32.
    sent = 2 * len(heads.keys) * per_head * ((forwards + 1) * (size - 1) * setting.itemsize + size * 4)
    rate = setting.cluster.rate(config.tp_size, size)
    ring = _transfer(setting, sent, (forwards + 2) * stage.count * (size - 1), rate)
    attending = (forwards + _BACKWARD) * rows * stage.blocks.attention / _flop_rate(setting)
    return _Transfer(sent, _together(setting, attending, ring.seconds) - attending)


def _pipeline(setting: Setting, stage: Stage) -> _Transfer:
    pp_size, cluster = setting.config.pp_size, setting.cluster
    if pp_size == 1:
        return _Transfer()
    rate = cluster.rate(cluster.size // pp_size, pp_size, collective=False)
    sends = 2 - (stage is setting.stages[0] or stage is setting.stages[-1])
    return _transfer(setting, sends * _rows(setting) * setting.in_blocks * stage.boundary, sends, rate)


def _data(setting: Setting, share: Share) -> tuple[_Transfer, _Transfer]:
    """What is sent beside the passes, and what after them."""
    config, cluster, shards = setting.config, setting.cluster, setting.shards
    replica = cluster.size // config.pp_size
    copies, gradients = setting.dims.size("replicate"), setting.widening * share.whole.trained
    all_reduced = 2 * gradients / shards * (copies - 1) / copies
    last = [
        _transfer(setting, all_reduced, 2 * (copies - 1), cluster.rate(config.tp_size * shards, copies)),
        _transfer(setting, share.tied / shards, 0, cluster.rate(replica, config.pp_size, collective=False)),
    ]
    during, rate, part = _Transfer(), _halved(setting, cluster.rate(config.tp_size, shards)), (shards - 1) / shards
    hops = (shards - 1) * sum(stage.count for stage in setting.stages) / config.pp_size
    if config.pp_size > 1:  # One all-gather of the weights, and one reduce-scatter of the gradients.
        last.append(_transfer(setting, part * (setting.gathered(share) + gradients), 2 * hops, rate))
    else:  # For each micro-batch, blocks are all-gathered twice.
        sent = part * (2 * setting.gathered(share) - share.ends.all + gradients)
        during = _transfer(setting, setting.count * sent, setting.count * 3 * hops, rate)
    backward = _computing(setting, 0) * _BACKWARD / (1 + _BACKWARD)  # Replicas all-reduce beside the last one.
    last[0] = _Transfer(last[0].sent, _together(setting, backward, last[0].seconds) - backward)
    return during, _Transfer(*map(sum, zip(*last, strict=True)))
