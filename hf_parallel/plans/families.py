"""The tensor-parallel plan of each family. The embedding, the head and stacked experts need not be named."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch.distributed.tensor.parallel import ParallelStyle

from hf_parallel.tensor_parallel.attention import Attention
from hf_parallel.tensor_parallel.column_row import FeedForward


@dataclass(frozen=True)
class Plan:
    """`styles` is laid over the config's `base_model_tp_plan`. A pattern matches the end of a module's name."""

    styles: Mapping[str, str | ParallelStyle] = field(default_factory=dict)
    decoder: bool = False  # one stack of causal blocks, and around it nothing that mixes tokens
    takes_positions: bool = True  # from `position_ids`, or else counts them from zero
    every_pattern_must_match: bool = False


_QKV = ("q_proj", "k_proj", "v_proj")
_GATED = FeedForward(["gate_proj", "up_proj"], "down_proj")
_GPT2_MLP = FeedForward(["c_fc"], "c_proj")
_FC = FeedForward(["fc1"], "fc2")

# Its config's `base_model_tp_plan` says all there is to say.
LLAMA = Plan(decoder=True)

PHI3 = Plan(
    {
        "self_attn": Attention(["qkv_proj"], "o_proj", packing="stacked", reads_config=True),
        "mlp": FeedForward(["gate_up_proj"], "down_proj"),
    },
    decoder=True,
)

OLMO2 = Plan({"self_attn": Attention(_QKV, "o_proj", wide_norms=["q_norm", "k_norm"])}, decoder=True)

QWEN2_MOE = Plan({"mlp.shared_expert": _GATED}, decoder=True)

GPT_OSS = Plan({"self_attn": Attention(_QKV, "o_proj", head_vectors=["sinks"])}, decoder=True)

GPT2 = Plan(
    {
        "attn": Attention(["c_attn"], "c_proj", packing="stacked", widths=["split_size"], dropouts=["attn_dropout"]),
        "mlp": _GPT2_MLP,
    },
    decoder=True,
)

GPT_BIGCODE = Plan(
    {"attn": Attention(["c_attn"], "c_proj", packing="grouped", widths=["embed_dim"]), "mlp": _GPT2_MLP}, decoder=True
)

GPT_NEOX = Plan(
    {"attention": Attention(["query_key_value"], "dense", packing="grouped", head_size="head_size")}, decoder=True
)

# It counts positions along the attention mask.
OPT = Plan({"self_attn": Attention(_QKV, "out_proj"), "layers.*": _FC}, decoder=True, takes_positions=False)

FALCON = Plan(
    {
        "self_attention": Attention(["query_key_value"], "dense", packing="grouped"),
        "mlp": FeedForward(["dense_h_to_4h"], "dense_4h_to_h"),
    },
    decoder=True,
)

_BERT_ATTENTION = Attention(
    ["self.query", "self.key", "self.value"], "output.dense", head_size="attention_head_size", dropouts=["self.dropout"]
)
BERT = Plan(
    {
        "layer.*.attention": _BERT_ATTENTION,
        "layer.*.crossattention": _BERT_ATTENTION,
        "layer.*": FeedForward(["intermediate.dense"], "output.dense"),
    }
)

_T5_ATTENTION = Attention(["q", "k", "v"], "o", head_size="key_value_proj_dim", head_tables=["relative_attention_bias"])
T5 = Plan(
    {
        "SelfAttention": _T5_ATTENTION,
        "EncDecAttention": _T5_ATTENTION,
        "DenseReluDense": FeedForward(["wi*"], "wo", dropouts=["dropout"]),
    }
)

BART = Plan({"self_attn": Attention(_QKV, "out_proj"), "encoder_attn": Attention(_QKV, "out_proj"), "layers.*": _FC})

VIT = Plan({"layers.*.attention": Attention(_QKV, "o_proj"), "mlp": _FC})

FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "granite"], LLAMA),
    **dict.fromkeys(["mixtral", "qwen3_moe"], LLAMA),
    "phi3": PHI3,
    "olmo2": OLMO2,
    "qwen2_moe": QWEN2_MOE,
    "gpt_oss": GPT_OSS,
    "gpt2": GPT2,
    "gpt_bigcode": GPT_BIGCODE,
    "gpt_neox": GPT_NEOX,
    "opt": OPT,
    "falcon": FALCON,
    "bert": BERT,
    "roberta": BERT,
    "t5": T5,
    "bart": BART,
    "vit": VIT,
}

# A layer that is only named colwise or rowwise all-gathers or slices, unless a dry run shows that it can be paired.
_LIKE_LLAMA = Plan(
    dict.fromkeys([*_QKV, "gate_proj", "up_proj"], "colwise") | dict.fromkeys(["o_proj", "down_proj"], "rowwise")
)
_LIKE_BLOOM = Plan(
    {"query_key_value": "colwise", "dense": "rowwise", "mlp": FeedForward(["dense_h_to_4h"], "dense_4h_to_h")}
)
_WIDE_ATTENTION = Attention(_QKV, "out_proj", widths=["embed_dim"])
_WIDE_BERT_ATTENTION = replace(_BERT_ATTENTION, widths=["all_head_size"])
_WIDE_BERT = Plan(
    {**BERT.styles, **dict.fromkeys(["layer.*.attention", "layer.*.crossattention"], _WIDE_BERT_ATTENTION)}
)
_GATED_ATTENTION = {"self_attn": Attention(_QKV, "o_proj", gated=True, head_norms=["q_norm", "k_norm"])}
# The layers around a hybrid's scans and convolutions are in mixers.py.
_HYBRID = Plan(_LIKE_LLAMA.styles, decoder=True)
_QWEN3_5 = Plan(_GATED_ATTENTION | {"mlp.shared_expert": _GATED})
_LFM2 = Plan(
    {
        "self_attn": Attention(_QKV, "out_proj", head_norms=["q_layernorm", "k_layernorm"]),
        **{"w1": "colwise", "w3": "colwise", "w2": "rowwise"},
    },
    decoder=True,
)

# No test of their own covers these, so the Trainer checks each on a tiny model.
RELATIVES = {
    **dict.fromkeys(["bert-generation", "camembert", "data2vec-text", "ernie", "roc_bert"], BERT),
    **dict.fromkeys(["roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"], BERT),
    **dict.fromkeys(["biogpt", "blenderbot", "blenderbot-small", "marian", "mbart", "pegasus", "plbart"], BART),
    **dict.fromkeys(["bitnet", "stablelm"], _LIKE_LLAMA),
    **dict.fromkeys(["bloom", "gpt_neox_japanese", "persimmon"], _LIKE_BLOOM),
    **dict.fromkeys(["bamba", "falcon_h1", "jamba", "nemotron_h"], _HYBRID),
    "granitemoehybrid": Plan(
        {**_HYBRID.styles, "shared_mlp": FeedForward(["input_linear"], "output_linear")}, decoder=True
    ),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _QWEN3_5),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], replace(_QWEN3_5, decoder=True)),
    **dict.fromkeys(["lfm2", "lfm2_moe"], _LFM2),
    **dict.fromkeys(["diffllama", "ergo", "hunyuan_v1_dense", "mllama", "zamba2", "zaya"], _LIKE_LLAMA),
    **dict.fromkeys(["mllama_text_model", "recurrent_gemma"], _LIKE_LLAMA),
    **dict.fromkeys(["megatron-bert", "rembert", "roformer"], _WIDE_BERT),
    **dict.fromkeys(["bigbird_pegasus", "whisper"], BART),
    "electra": BERT,
    "fuyu": _LIKE_BLOOM,
    "modernbert-decoder": Plan({"attn": Attention(_QKV, "Wo"), "mlp": FeedForward(["Wi"], "Wo", dropouts=["drop"])}),
    "phi4_multimodal": Plan(PHI3.styles),
    **dict.fromkeys(["mvp", "trocr"], Plan({"layers.*": _FC})),  # Their attention takes its width from its input.
    "deepseek_v3": LLAMA,
    "llama4_text": Plan(decoder=True, takes_positions=False),  # Its chunks of attention go by place in the row.
    "gpt_neo": Plan({"attn.attention": Attention(_QKV, "out_proj", dropouts=["attn_dropout"]), "mlp": _GPT2_MLP}),
    "mpt": Plan({"Wqkv": "colwise", "out_proj": "rowwise", "ffn": FeedForward(["up_proj"], "down_proj")}),
    "xglm": Plan({"self_attn": _WIDE_ATTENTION, "layers.*": _FC}),
}
