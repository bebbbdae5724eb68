"""The tensor-parallel styles of the layers around each token mixer. A layer of any family gets the first that fits."""

from dataclasses import replace

from hf_parallel.tensor_parallel.mixers import Mixer

_GATED_DELTA_NET = Mixer(
    ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"],
    "out_proj",
    heads="num_v_heads",
    head_size="head_v_dim",
    groups="num_k_heads",
    group_size="head_k_dim",
    sections={"in_proj_qkv": "GGH", "in_proj_z": "H", "in_proj_b": "h", "in_proj_a": "h"}
    | {"conv1d": "GGH", "A_log": "h", "dt_bias": "h"},
    widths={"num_v_heads": "h", "num_k_heads": "g", "value_dim": "H", "key_dim": "G", "conv_dim": "GGH"},
    shared=["norm"],
)
# Qwen3-Next lists all that belongs to one key head together.
_GROUPED_DELTA_NET = replace(
    _GATED_DELTA_NET,
    columns=["in_proj_qkvz", "in_proj_ba"],
    sections={"in_proj_qkvz": "*", "in_proj_ba": "*", "conv1d": "GGH", "A_log": "h", "dt_bias": "h"},
)
_UNFUSED_DELTA_NET = replace(
    _GATED_DELTA_NET,
    columns=["q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "g_proj"],
    row="o_proj",
    sections={"q_proj": "G", "k_proj": "G", "v_proj": "H", "b_proj": "h", "a_proj": "h", "g_proj": "H"}
    | {"conv1d": "GGH", "A_log": "h", "dt_bias": "h"},
    shared=["o_norm"],
)

_KIMI_DELTA_ATTENTION = Mixer(
    ["q_proj", "k_proj", "v_proj", "b_proj", "forget_gate.f_b_proj", "g_b_proj"],
    "o_proj",
    heads="num_heads",
    head_size="head_dim",
    sections=dict.fromkeys(["q_proj", "k_proj", "v_proj", "forget_gate.f_b_proj", "g_b_proj"], "H")
    | {"b_proj": "h", "conv1d": "HHH", "forget_gate.A_log": "h", "forget_gate.dt_bias": "H"},
    widths={"num_heads": "h", "qkv_dim": "H", "conv_dim": "HHH", "forget_gate.num_heads": "h"},
    shared=["o_norm"],
    before=["forget_gate.f_a_proj", "g_a_proj"],
)
_FULL_RANK_KIMI = replace(
    _KIMI_DELTA_ATTENTION,
    columns=["q_proj", "k_proj", "v_proj", "b_proj", "forget_gate.f_proj", "g_proj"],
    sections={**_KIMI_DELTA_ATTENTION.sections, "forget_gate.f_proj": "H", "g_proj": "H"},
    before=(),
)

_MAMBA2 = Mixer(
    ["in_proj"],
    "out_proj",
    heads="num_heads",
    head_size="head_dim",
    groups="n_groups",
    group_size="ssm_state_size",
    sections={"in_proj": "HHGGh", "mup_vector": "HHGGh", "conv1d": "HGG", "norm": "H"}
    | dict.fromkeys(["A_log", "D", "dt_bias"], "h"),
    widths={"num_heads": "h", "n_groups": "g", "intermediate_size": "H", "conv_dim": "HGG"},
    group_norm="norm",
)

_MAMBA = Mixer(
    ["in_proj"],
    "out_proj",
    heads="intermediate_size",
    sections={"in_proj": "HH"} | dict.fromkeys(["conv1d", "dt_proj", "A_log", "D"], "H"),
    widths={"intermediate_size": "H"},
    inner_row="x_proj",
)
_NORMED_MAMBA = replace(_MAMBA, shared=["dt_layernorm", "b_layernorm", "c_layernorm"])

_SHORT_CONVOLUTION = Mixer(["in_proj"], "out_proj", heads="conv.in_channels", sections={"in_proj": "HHH", "conv": "H"})

MIXER_STYLES = {
    "torch_chunk_gated_delta_rule": [_GATED_DELTA_NET, _GROUPED_DELTA_NET, _UNFUSED_DELTA_NET],
    "chunk_kimi_delta_attention": [_KIMI_DELTA_ATTENTION, _FULL_RANK_KIMI],
    "mamba2_chunk_scan": [_MAMBA2],
    "mamba_selective_scan": [_MAMBA, _NORMED_MAMBA],
    "causal_conv1d_fn": [_SHORT_CONVOLUTION],
}
