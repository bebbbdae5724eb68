"""Configs with the sizes of released hybrids and vision-language models, and their billions of parameters."""

import copy

from transformers import AutoConfig

_DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16, "head_dim": 256}
_QWEN3_5 = {**_DELTA_NET, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
_QWEN3_5 |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48, "vocab_size": 248320}
_QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_GEMMA_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_GEMMA = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
_GEMMA |= {"sliding_window": 1024}
_NEMOTRON = {"M": "mamba", "*": "attention", "-": "mlp"}
_LFM2_ATTENTION = (2, 5, 8, 10, 12, 14)
_SETTINGS = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": {**_QWEN_TOWER, "out_hidden_size": 5120}},
    "qwen3_next": {**_DELTA_NET, "hidden_size": 2048, "num_hidden_layers": 48, "linear_num_value_heads": 32}
    | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512},
    "nemotron_h": {"hidden_size": 4096, "intermediate_size": 21504, "mamba_num_heads": 128, "mamba_head_dim": 64}
    | {"layers_block_type": [_NEMOTRON[kind] for kind in "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"]}
    | {"n_groups": 8, "ssm_state_size": 128, "chunk_size": 128, "vocab_size": 131072},
    "granitemoehybrid": {"hidden_size": 4096, "num_hidden_layers": 40, "num_key_value_heads": 8, "vocab_size": 100352}
    | {"layer_types": ["attention" if number % 10 == 5 else "mamba" for number in range(40)]}
    | {"num_local_experts": 72, "num_experts_per_tok": 10, "intermediate_size": 768, "shared_intermediate_size": 1536}
    | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128, "tie_word_embeddings": True},
    "falcon_h1": {"hidden_size": 5120, "intermediate_size": 21504, "num_hidden_layers": 72, "vocab_size": 261120}
    | {"num_attention_heads": 20, "num_key_value_heads": 4, "head_dim": 128, "mamba_d_ssm": 4096, "mamba_n_heads": 32}
    | {"mamba_d_head": 128, "mamba_n_groups": 2, "mamba_d_state": 256, "mamba_chunk_size": 128, "mamba_rms_norm": True},
    "lfm2": {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 12288, "vocab_size": 65536}
    | {"layer_types": ["full_attention" if number in _LFM2_ATTENTION else "conv" for number in range(16)]},
    "qwen3_vl": {
        "text_config": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
        | {"num_key_value_heads": 8},
        "vision_config": {**_QWEN_TOWER, "out_hidden_size": 4096},
    },
    "gemma3": {
        "text_config": {**_GEMMA, "num_hidden_layers": 62, "head_dim": 128},
        "vision_config": {**_GEMMA_TOWER, "image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "gemma4": {
        "text_config": {**_GEMMA, "num_hidden_layers": 60, "head_dim": 256, "global_head_dim": 512}
        | {"num_global_key_value_heads": 4, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
        | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0},
        "vision_config": {**_GEMMA_TOWER, "num_key_value_heads": 16, "head_dim": 72},
    },
    "gemma4:small": {  # It has an embedding for each layer, layers that share keys, and an audio tower.
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42}
        | {"num_key_value_heads": 2, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
        "vision_config": {},
        "audio_config": {},
    },
}
BILLIONS = dict(zip(_SETTINGS, (27, 27, 80, 8, 32, 34, 1.2, 8.8, 27, 31, 8), strict=True))


def released_config(name):
    return AutoConfig.for_model(name.partition(":")[0], **copy.deepcopy(_SETTINGS[name]))
