"""A plain Trainer script, which knows nothing of hf_parallel."""

import json
from pathlib import Path

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(max_steps=4, logging_steps=1, learning_rate=0.01, disable_tqdm=True)
(args,) = parser.parse_args_into_dataclasses()

set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 12))]
trainer = Trainer(model=model, args=args, train_dataset=rows)
trainer.train()
trainer.save_model()

if trainer.is_world_process_zero():
    LlamaForCausalLM.from_pretrained(args.output_dir)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    held = sum(parameter.numel() for parameter in model.parameters() if not parameter.is_meta)
    Path(args.output_dir, "report.json").write_text(json.dumps({"losses": losses, "parameters": held}))
