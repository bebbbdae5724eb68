"""Tiny random models of each family, and data for each head."""

import copy
import string

import tokenizers
import torch
import transformers
from transformers import AutoConfig

VOCABULARY = 67
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
_COMMON |= {"classifier_dropout": 0.0, "max_position_embeddings": 256}
_ENCODER = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 41}
_LLAMA = {**_ENCODER, "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 4, "head_dim": 4}
_WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 40}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 40, "mlp_only_layers": [1]}
_GPT2 = {"n_embd": 24, "n_head": 3, "n_layer": 4, "n_positions": 32, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
_BERT = {**_ENCODER, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 32}
_BART_SIDE = {"layers": 2, "attention_heads": 3, "ffn_dim": 41}
CONFIGS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 3},
    "qwen2": {**_LLAMA, **_WINDOW, "use_sliding_window": True},
    "qwen3": _LLAMA,
    "gemma2": {**_LLAMA, **_WINDOW, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": {**_LLAMA, **_WINDOW},
    "phi3": _LLAMA,
    "olmo2": _LLAMA,
    "granite": {**_LLAMA, "embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "gpt_oss": {**_LLAMA, **_WINDOW, **_EXPERTS, "num_local_experts": 2, "intermediate_size": 4}
    | {"num_key_value_heads": 2},
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gpt_neox": {**_ENCODER, "num_hidden_layers": 4},
    "opt": {**_ENCODER, "num_hidden_layers": 4, "ffn_dim": 41, "word_embed_proj_dim": 24, "dropout": 0.0}
    | {"max_position_embeddings": 32, "init_std": 0.2},
    "falcon": {"hidden_size": 24, "num_attention_heads": 6, "num_hidden_layers": 4, "bias": True},
    "mixtral": {**_LLAMA, **_EXPERTS, "num_local_experts": 4},
    "qwen2_moe": {**_LLAMA, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 21},
    "qwen3_moe": {**_LLAMA, **_QWEN_EXPERTS},
    "bert": _BERT,
    "roberta": _BERT,
    "t5": {"d_model": 24, "d_kv": 4, "d_ff": 41, "num_layers": 2, "num_heads": 3, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 3},
    "bart": {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _BART_SIDE.items()}
    | {"d_model": 24, "dropout": 0.0, "max_position_embeddings": 32, "scale_embedding": True, "init_std": 0.2},
    "vit": {**_ENCODER, "image_size": 8, "patch_size": 4},
}
_TOWER = {**_ENCODER, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "num_hidden_layers": 3}
_DELTA_NET = {**_LLAMA, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4}
# With the usual epsilon, the last digit of the weights moves one process's own second gradient by 2%.
_DELTA_NET |= {"linear_value_head_dim": 6, "rms_norm_eps": 0.01}
_MROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_MAMBA2 = {"mamba_n_heads": 6, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_5_text": {**_DELTA_NET, "rope_parameters": _MROPE},
    "qwen3_next": {**_DELTA_NET, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 21},
    "nemotron_h": {**_LLAMA, "layers_block_type": ["mamba", "attention", "mamba", "mlp"], "n_groups": 2}
    | {"mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 4, "chunk_size": 8},
    "granitemoehybrid": {**_LLAMA, **_MAMBA2, **_EXPERTS, "layer_types": ["mamba", "attention"] * 2}
    | {"num_local_experts": 4, "shared_intermediate_size": 21},
    "falcon_h1": {**_LLAMA, **_MAMBA2, "mamba_d_ssm": 48, "mamba_n_groups": 2, "mamba_rms_norm": True}
    | {"ssm_multipliers": [0.5, 1.5, 0.7, 1.3, 0.9]},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "jamba": {**_LLAMA, **_EXPERTS, "num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"mamba_d_state": 4, "mamba_dt_rank": 3},
}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 16, "out_hidden_size": 24, "intermediate_size": 20}
_QWEN_TOWER |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
_QWEN_TOKENS = {"image_token_id": 0, "video_token_id": 67, "vision_start_token_id": 68, "vision_end_token_id": 69}
_TEXT = {**_COMMON, **_LLAMA, "vocab_size": 70}
_STEADY = {"initializer_range": 0.1, "rms_norm_eps": 0.1}  # Gemma 4 likewise, as it does not scale its scores.
_GEMMA4 = {**_TEXT, **_STEADY, "layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
_GEMMA4 |= {"sliding_window": 3, "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 8}
_GEMMA4 |= {"vocab_size_per_layer_input": 70, "hidden_size_per_layer_input": 5, "use_bidirectional_attention": "vision"}
# Families with no plan of their own.
OTHERS = {
    "whisper": {**CONFIGS["bart"], "num_mel_bins": 5, "max_source_positions": 6, "decoder_start_token_id": 1},
    "llava": {
        "text_config": {"model_type": "llama", **_COMMON, **_LLAMA, "vocab_size": 70},
        "vision_config": _TOWER,
        "image_token_id": 0,
    },
    "qwen3_vl": {
        "text_config": {**_TEXT, "head_dim": 8, "num_hidden_layers": 5}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}},
        "vision_config": {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
        **_QWEN_TOKENS,
    },
    "qwen3_5": {"text_config": _TEXT | HYBRIDS["qwen3_5_text"], "vision_config": _QWEN_TOWER, **_QWEN_TOKENS},
    "gemma3": {
        "text_config": _TEXT | _WINDOW,
        "vision_config": {**_ENCODER, "image_size": 8, "patch_size": 4, "vision_use_head": False},
        **{"image_token_index": 0, "mm_tokens_per_image": 4},
    },
    "gemma4": {
        "text_config": _GEMMA4,
        "vision_config": {**_ENCODER, "num_key_value_heads": 3, "head_dim": 8, "patch_size": 2}
        | {"pooling_kernel_size": 2, "position_embedding_size": 8, **_STEADY},
        **{"image_token_id": 0, "video_token_id": 67, "audio_token_id": 70},
    },
    "granite4_vision": {
        "text_config": _TEXT | {"num_hidden_layers": 6},
        "vision_config": {**_TOWER, "model_type": "siglip_vision_model", "hidden_size": 64, "num_attention_heads": 2}
        | {"num_hidden_layers": 2, "patch_size": 2, "vision_use_head": False},
        "qformer_config": {"model_type": "blip_2_qformer", "num_hidden_layers": 1, "intermediate_size": 16}
        | {"cross_attention_frequency": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        **{"image_token_index": 0, "vision_feature_select_strategy": "full", "image_grid_pinpoints": [[8, 8]]},
        **{"deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": [4]},
        **{"downsample_rate": "1/2", "projector_dropout": 0.0},
    },
    "mistral3": {
        "text_config": {"model_type": "mistral", **_TEXT},
        "vision_config": {**_ENCODER, "model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 2},
        "image_token_index": 0,
    },
    "phi4_multimodal": {
        **_TEXT,
        "original_max_position_embeddings": 256,
        "vision_config": {**_ENCODER, "image_size": 8, "crop_size": 8, "patch_size": 2, "image_token_id": 0}
        | {"num_hidden_layers": 3},
        "audio_config": {"hidden_size": 24, "intermediate_size": 20, "num_blocks": 2, "num_attention_heads": 3}
        | dict.fromkeys(["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 24)
        | {"input_size": 8, "audio_token_id": 67},
    },
    "qwen2_audio": {
        "text_config": {"model_type": "qwen2", **_TEXT},
        "audio_config": {"d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 3, "encoder_ffn_dim": 41}
        | {"num_mel_bins": 5, "max_source_positions": 8},
        "audio_token_index": 0,
    },
    **HYBRIDS,
    "deepseek_v3": {**_LLAMA, **_EXPERTS, "num_key_value_heads": 6, "head_dim": 4, "first_k_dense_replace": 1}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "n_shared_experts": 1, "moe_intermediate_size": 16}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "llama4_text": {**_LLAMA, "intermediate_size": 16, "intermediate_size_mlp": 40, "num_local_experts": 4}
    | {"interleave_moe_layer_step": 2, "attention_chunk_size": 5, "floor_scale": 3, "attn_scale": 0.5},
    "fnet": _BERT,
    "modernbert": {**_ENCODER, "local_attention": 6, "global_attn_every_n_layers": 2},
}
ENCODERS = {
    "bert": "MaskedLM",
    "roberta": "MaskedLM",
    "t5": "Seq2SeqLM",
    "bart": "Seq2SeqLM",
    "vit": "ImageClassification",
    "whisper": "SpeechSeq2Seq",
    "llava": "ImageTextToText",
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "gemma3", "gemma4", "granite4_vision", "mistral3"], "ImageTextToText"),
    "qwen2_audio": "Seq2SeqLM",
    "modernbert": "MaskedLM",
}
DECODERS = [family for family in CONFIGS if family not in ENCODERS]


def tiny_config(family="llama", **changes):
    return AutoConfig.for_model(
        family, **{**_COMMON, **copy.deepcopy((CONFIGS | OTHERS).get(family, _LLAMA)), **changes}
    )


def auto_class(head):
    return getattr(transformers, f"AutoModelFor{head}")


def tiny_model(family="llama", head=None, **changes):
    torch.manual_seed(0)
    model = auto_class(head or ENCODERS.get(family, "CausalLM")).from_config(tiny_config(family, **changes))
    with torch.no_grad():  # Zero biases and unit norms would hide their being counted twice.
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (
                tensor.ndim == 1 or name.endswith(("final_logits_bias", "projection_weight"))
            ):
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model


def with_lora(model, **options):
    import peft

    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def samples(lengths, head="CausalLM", seed=0):
    """One sample of each length. Each has another number of labels, and the last token of the vocabulary is one."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for number, length in enumerate(lengths):
        ids = torch.randint(4, VOCABULARY, (length,), generator=generator).tolist()
        ids[-2:] = [VOCABULARY - 1, 2]
        skipped = number % (length - 1)
        labels = [-100] * skipped + ids[skipped:]
        targets = {
            "SequenceClassification": {"labels": number % 2},
            "TokenClassification": {"labels": [label if label < 0 else label % 2 for label in labels]},
            "QuestionAnswering": {"start_positions": number % length, "end_positions": length - 1},
            "Seq2SeqLM": {"labels": ids[skipped:]},
        }
        sample = {"input_ids": ids, "attention_mask": [1] * length, **targets.get(head, {"labels": labels})}
        if head == "ImageClassification":
            sample = {"pixel_values": torch.randn(3, 8, 8, generator=generator), "labels": number % 2}
        elif head == "SpeechSeq2Seq":
            sample = {"input_features": torch.randn(5, 12, generator=generator), "labels": ids}
        elif head == "ImageTextToText":
            image = {"input_ids": [0] * 4, "attention_mask": [1] * 4, "labels": [-100] * 4}
            sample = {name: image[name] + sample[name] for name in image}
            sample["pixel_values"] = torch.randn(3, 8, 8, generator=generator)
        made.append(sample)
    return made


def collate(rows, side="right"):
    batch = {}
    for name, first in rows[0].items():
        values = [torch.as_tensor(row[name]) for row in rows]
        padding_value = {"input_ids": 3, "labels": -100, "shift_labels": -100}.get(name, 0)
        is_sequence = isinstance(first, list)
        batch[name] = (
            torch.nn.utils.rnn.pad_sequence(values, True, padding_value, side) if is_sequence else torch.stack(values)
        )
    return batch


def tiny_tokenizer():
    """One token for each letter, with the special ones where the tiny models have them."""
    symbols = ["?", "<s>", "</s>", "<pad>", *string.ascii_letters, *string.digits, " "]
    letters = tokenizers.models.BPE({symbol: number for number, symbol in enumerate(symbols)}, [], unk_token="?")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
