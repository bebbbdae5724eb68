"""Fine-tune a chat model with LoRA, on the assistant's turns alone, in any layout. It needs PEFT.

accelerate launch --multi_gpu --num_processes 2 recipes/lora_chat.py --parallel_config pp=2 --train_file chats.jsonl
"""

import sys
from dataclasses import dataclass, field

import torch
from chat_data import ChatArguments, load_conversations
from common import ModelArguments, TrainingArguments, layout, load_model, load_tokenizer, main, pad_after
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from transformers.utils import is_bitsandbytes_available

import hf_parallel

try:
    import peft
except ModuleNotFoundError:
    sys.exit("error: This recipe needs PEFT. Run `pip install peft`.")


@dataclass
class LoraArguments:
    lora_r: int = field(default=8, metadata={"help": "The rank of each update."})
    lora_alpha: int = field(default=16, metadata={"help": "Updates are scaled by lora_alpha / lora_r."})
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = field(default=None, metadata={"help": "By default, every linear layer."})
    lora_modules_to_save: list[str] | None = field(default=None, metadata={"help": "Modules to train in full."})
    load_in_4bit: bool = field(default=False, metadata={"help": "QLoRA: keep the frozen weights in NF4."})


def load_in_4bit(source: ModelArguments, args: TrainingArguments) -> PreTrainedModel:
    """As in the QLoRA paper: NF4 with double quantization, and products in the precision of the run."""
    if not is_bitsandbytes_available():
        raise ValueError("--load_in_4bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32,
    )
    return load_model(AutoModelForCausalLM, source, args, quantization_config=quantization)


def build_trainer(
    source: ModelArguments, lora: LoraArguments, data: ChatArguments, args: TrainingArguments
) -> hf_parallel.Trainer:
    model = load_in_4bit(source, args) if lora.load_in_4bit else load_model(AutoModelForCausalLM, source, args)
    tokenizer = load_tokenizer(source, model)
    training, held_out = load_conversations(data, tokenizer, args.seed)
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules=lora.lora_target_modules or "all-linear",
        modules_to_save=lora.lora_modules_to_save,
    )
    return hf_parallel.Trainer(
        model=peft.get_peft_model(model, adapter),
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        data_collator=pad_after,
        processing_class=tokenizer,
        parallel_plugin=layout(args),
    )


if __name__ == "__main__":
    defaults = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "output_dir": "outputs/lora_chat",
        "learning_rate": 5e-4,
    }
    main(build_trainer, (ModelArguments, LoraArguments, ChatArguments, TrainingArguments), defaults, steps=10)
