"""Every internal of another library that the package relies on, and why no public name does the same.

Each table maps a reason to dotted paths. A path with parentheses also fixes the names of its parameters.
test_inventory.py fails when an entry moves or changes, when the package uses a private name that is not here, and
when it no longer uses one that is. test_overrides.py fails when a library stops calling one of our overrides.
"""

# The releases from which the signatures were taken. Of an older one, only the names are checked.
RELEASES = {"torch": "2.13", "transformers": "5.27", "accelerate": "1.16", "trl": "1.20"}

PRIVATE_TRAINER_OVERRIDES = {
    "Loaders serve a data-parallel rank, and TRL's trainers build theirs through these too.": [
        "transformers.Trainer._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, "
        "dataloader_key)",
        "transformers.Trainer._get_train_sampler(train_dataset)",
        "transformers.Trainer._get_eval_sampler(eval_dataset)",
    ],
    "A batch that several ranks share is counted once, and a dummy batch not at all.": [
        "transformers.Trainer._get_num_items_in_batch(batch_samples, device)",
        "transformers.Trainer._track_num_input_tokens(inputs)",
    ],
    "The stock methods may bypass the Accelerator, and the norm must be that of all shards.": [
        "transformers.Trainer._clip_grad_norm(model)",
        "transformers.Trainer._get_grad_norm(model, grad_norm)",
    ],
    "Unlike `log`, all ranks call it together, and it holds all the time that is not spent on training.": [
        "transformers.Trainer._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, "
        "start_time, learning_rate)",
    ],
    "Unlike `train`, it begins when `model_init` has made the model, and it logs the number of parameters.": [
        "transformers.Trainer._inner_training_loop(batch_size, args, resume_from_checkpoint, trial, "
        "ignore_keys_for_eval)",
    ],
    "Each shard is on its device already.": ["transformers.Trainer._move_model_to_device(model, device)"],
    "All ranks write one atomic checkpoint. Callbacks run only before and after a save.": [
        "transformers.Trainer._save(output_dir, state_dict)",
        "transformers.Trainer._save_checkpoint(model, trial)",
        "transformers.Trainer._save_optimizer_and_scheduler(output_dir)",
        "transformers.Trainer._save_scaler(output_dir)",
        "transformers.Trainer._save_rng_state(output_dir)",
    ],
    "It says which epoch comes first, and after a restart there may be none left.": [
        "transformers.Trainer._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, "
        "resume_from_checkpoint, trial)",
    ],
    "A checkpoint in the background must be whole before the best is loaded, and others are removed.": [
        "transformers.Trainer._finalize_training(trial, num_train_samples, start_time)",
    ],
    "Each rank reads its own shards, whatever layout wrote them.": [
        "transformers.Trainer._load_from_checkpoint(resume_from_checkpoint, model)",
        "transformers.Trainer._load_best_model()",
        "transformers.Trainer._load_optimizer_and_scheduler(checkpoint)",
        "transformers.Trainer._load_rng_state(checkpoint)",
    ],
}

PRIVATE_NAMES = {
    # The Trainer, Accelerate and TRL
    "Our overrides do what the stock methods did with these, and a subclass may have its own.": [
        "transformers.Trainer._prepare_inputs(inputs)",
        "transformers.Trainer._get_output_dir(trial)",
        "transformers.Trainer._push_from_checkpoint(checkpoint_folder)",
    ],
    "Arguments and a state that were made before the ranks were joined believe that their process is alone.": [
        "transformers.TrainingArguments._setup_devices",
        "accelerate.PartialState._reset_state()",
    ],
    "Asking a state that does not exist yet would make one.": ["accelerate.PartialState._shared_state"],
    "`n_gpu` cannot be set, and above 1 it adds nn.DataParallel.": ["transformers.TrainingArguments._n_gpu"],
    "An Accelerator has no public list of what it has prepared.": [
        "accelerate.Accelerator._models",
        "accelerate.Accelerator._optimizers",
        "accelerate.Accelerator._schedulers",
        "accelerate.Accelerator._dataloaders",
        "accelerate.Accelerator._custom_objects",
    ],
    "`install()` adds its flag to a parser that lacks it, and TRL has its own copy of the parser.": [
        "argparse.ArgumentParser._option_string_actions",
        "trl.scripts._hf_argparser.HfArgumentParser",
    ],
    "TRL's loss records metrics, which only the last stage has.": [
        "trl.SFTTrainer._metrics",
        "trl.SFTTrainer._total_train_tokens",
        "trl.GRPOTrainer._last_world_entropy",
    ],
    "The loss of a subclass that replaces it is not known.": ["trl.DPOTrainer._compute_loss"],
    "TRL has no hooks around a rollout, or around its calls of a model.": [
        "trl.GRPOTrainer._generate_and_score_completions(inputs)",
        "trl.GRPOTrainer._generate(prompts)",
        "trl.GRPOTrainer._get_per_token_logps_and_entropies",
        "trl.DistillationTrainer._get_last_hidden_state",
    ],
    "In a rollout, Accelerate's functions gather from one rank of those that share a batch.": [
        "accelerate.utils.operations._gpu_gather(tensor)",
        "accelerate.utils.operations._gpu_gather_object(object)",
    ],
    "The cache of reference log-probabilities is keyed by the weights of all ranks.": [
        "trl.DPOTrainer._precompute_ref_logps(dataset, name, batch_size)",
        "trl.DPOTrainer._precompute_model_hash",
    ],
    "KTO's KL estimate is that of a whole round, and is computed before the step.": [
        "trl.KTOTrainer._prepare_dataset(dataset, processing_class, args, dataset_name)",
        "trl.KTOTrainer._compute_kl_logps(model, batch)",
        "trl.KTOTrainer._is_vision_dataset",
    ],
    "TRL's fused head runs on shards of the vocabulary and of the tokens.": [
        "trl.trainer.utils._ChunkedLogProbFunction.forward(ctx, hidden, weight, bias, targets, temperature, "
        "chunk_size, final_logit_softcapping, logit_scale, outputs, support_ids, score_ids)",
    ],
    "vLLM gets whole weights, which TRL merges with their adapters.": [
        "trl.generation.vllm_generation.VLLMGeneration._iter_named_params()",
        "trl.generation.vllm_generation.VLLMGeneration._weight_metadata",
        "trl.generation.vllm_generation._merge_lora(module, weight)",
    ],
    "FSDP cannot follow a model that runs inside a backward pass.": ["torch._C._current_graph_task_id"],
    "Rows are generated in groups only if the settings, with their defaults, leave the cache alone.": [
        "transformers.GenerationMixin._prepare_generation_config(generation_config, kwargs)",
    ],
    # Models
    "A model's class, unlike an auto class, has no public way to be built in a dtype.": [
        "transformers.PreTrainedModel._from_config(config, kwargs)",
    ],
    "It has no public getter, and its public setter would also reach a model's towers.": [
        "transformers.PreTrainedConfig._attn_implementation",
    ],
    "Nothing public says whether a model has SDPA, a replaced loss, or weights that are not saved.": [
        "transformers.PreTrainedModel._supports_sdpa",
        "transformers.PreTrainedModel._loss_function",
        "transformers.PreTrainedModel._keys_to_ignore_on_save",
    ],
    "They are the hooks of Transformers' experts interface, which every implementation of it calls.": [
        "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate",
        "transformers.models.ergo.modeling_ergo.ErgoExperts._apply_post_expert_norm",
    ],
    "PEFT must be told how the weights lie when a rank has one expert.": [
        "peft.tuners.lora.layer.ParamWrapper._did_swap_in_out_features",
    ],
    "It shows where an activation checkpoint begins.": ["torch._C._autograd._top_saved_tensors_default_hooks"],
    "What a node of the graph keeps can be read and replaced only under these names, which torch documents.": [
        "torch._C._functions.MulBackward0._saved_self",
        "torch._C._functions.MulBackward0._saved_other",
        "torch._C._functions.MulBackward0._raw_saved_self",
        "torch._C._functions.MulBackward0._raw_saved_other",
        "torch._C._functions.GeluBackward0._saved_approximate",
        "torch._C._autograd.SavedTensor.unpack_hook",
    ],
    "It tells a loss's call of `backward` from one of `grad`.": ["torch.autograd._is_checkpoint_valid"],
    "FSDP must not all-gather these weights in 16 bits.": [
        "transformers.PreTrainedModel._keep_in_fp32_modules",
        "transformers.PreTrainedModel._keep_in_fp32_modules_strict",
    ],
    "A compiled graph, and what keeps attention's output, go inside a block's checkpoint.": [
        "transformers.PreTrainedModel._gradient_checkpointing_func"
    ],
    "A dry run sets GPU kernels aside for a while, and the public setters would load or check them.": [
        "transformers.PreTrainedConfig._attn_implementation_internal",
        "transformers.PreTrainedConfig._experts_implementation_internal",
        "transformers.PreTrainedModel._use_kernels",
    ],
    "It keeps `initialize_weights` to the buffers of a model that has no weights.": [
        "transformers.PreTrainedModel._is_hf_initialized",
    ],
    "A stage must add the router logits of earlier stages to those of the running pass.": [
        "transformers.utils.output_capturing._active_collector",
    ],
    # torch
    "A range in the profiler is costly even when none runs.": ["torch.autograd.profiler._is_profiler_enabled"],
    "Every schedule waits for its transfers there, and gives that no name in the profiler.": [
        "torch.distributed.pipelining.schedules._wait_batch_p2p(work)",
    ],
    "Hooks can be added in public, but not listed, copied or set aside.": [
        "torch.nn.Module._forward_hooks",
        "torch.nn.Module._forward_pre_hooks",
        "torch.nn.modules.module._global_forward_hooks",
        "torch.nn.modules.module._global_forward_pre_hooks",
        "torch.nn.Module._backward_pre_hooks",
        "torch.nn.Module._load_state_dict_pre_hooks",
        "torch.nn.Module._load_state_dict_post_hooks",
        "torch.Tensor._backward_hooks",
        "torch.Tensor._post_accumulate_grad_hooks",
    ],
    "Blocks, parameters and buffers are swapped for a while, without the checks and hooks of registering them.": [
        "torch.nn.Module._modules",
        "torch.nn.Module._parameters",
        "torch.nn.Module._buffers",
    ],
    "A tensor subclass that has no values, is no view, and may be a parameter.": [
        "torch.Tensor._make_subclass",
        "torch.Tensor._make_wrapper_subclass",
        "torch.nn.Parameter._is_param",
    ],
    "Only these show that a tensor was changed in place, and which one a view belongs to.": [
        "torch.Tensor._version",
        "torch.Tensor._base",
    ],
    "Our modes step aside for long calls, and a callback's lets `module.to` ask about a tensor's type.": [
        "torch.overrides._get_current_function_mode()",
        "torch._has_compatible_shallow_copy_type",
    ],
    "Only this shows that a rank has begun a collective of the script's, and will not come to ours.": [
        "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    ],
    "Only these show a thread where the main one is, and whether a collective is pending, at no cost to either.": [
        "sys._current_frames",
        "torch._ops",
        "torch._C._distributed_c10d._dump_fr_trace_json",
    ],
    "The loss scales its gradient in place, unless the graph is retained.": [
        "torch._C._autograd._get_current_graph_task_keep_graph",
    ],
    "One kernel for many tensors, and a check for which the host does not wait.": [
        "torch._utils._flatten_dense_tensors",
        "torch._utils._unflatten_dense_tensors",
        "torch._foreach_copy_",
        "torch._foreach_mul_",
        "torch._foreach_norm",
        "torch._foreach_zero_",
        "torch._assert_async",
    ],
    "Transformers registers its outputs with this pytree, and the dispatch mode has no other home.": [
        "torch.utils._pytree.tree_map_only",
        "torch.utils._python_dispatch.TorchDispatchMode",
    ],
    "Ring attention needs the log-sum-exp, which `scaled_dot_product_attention` does not return.": [
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout_p, is_causal, "
        "attn_mask, scale)",
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(grad_out, query, key, value, out, "
        "logsumexp, dropout_p, is_causal, attn_mask, scale)",
        "torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, "
        "return_debug_mask, scale)",
        "torch.ops.aten._scaled_dot_product_flash_attention_backward(grad_out, query, key, value, out, logsumexp, "
        "cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, philox_seed, philox_offset, scale)",
        "torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, attn_bias, compute_log_sumexp, "
        "dropout_p, is_causal, scale)",
        "torch.ops.aten._scaled_dot_product_efficient_attention_backward(grad_out_, query, key, value, attn_bias, "
        "out, logsumexp, philox_seed, philox_offset, dropout_p, grad_input_mask, is_causal, scale)",
        "torch.ops.aten._flash_attention_forward(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, "
        "is_causal, return_debug_mask, scale, window_size_left, window_size_right, seqused_k, alibi_slopes, "
        "block_table, num_splits)",
        "torch.ops.aten._flash_attention_backward(grad_out, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, "
        "max_q, max_k, dropout_p, is_causal, rng_state, unused, scale, window_size_left, window_size_right)",
    ],
    "The ring takes cuDNN where `scaled_dot_product_attention` would.": [
        "torch._fused_sdp_choice",
        "torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, attn_bias, compute_log_sumexp, "
        "dropout_p, is_causal, return_debug_mask, scale)",
        "torch.ops.aten._scaled_dot_product_cudnn_attention_backward(grad_out, query, key, value, out, logsumexp, "
        "philox_seed, philox_offset, attn_bias, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, scale)",
    ],
    "The collectives that `torch.compile` can trace and reorder.": [
        "torch.distributed._functional_collectives.all_reduce",
        "torch.distributed._functional_collectives.all_gather_tensor",
        "torch.distributed._functional_collectives.reduce_scatter_tensor",
        "torch.distributed._functional_collectives.all_to_all_single",
    ],
    "`hf-parallel check` makes sure that something was compiled, and its ranks end at once.": [
        "torch._dynamo.utils.counters",
        "os._exit",
    ],
    "oneDNN's product of plain tensors has no public call.": [
        "torch.ops.mkldnn._linear_pointwise(X, W, B, attr, scalars, algorithm)"
    ],
    "A cast treats all values alike, though it is not tagged as pointwise.": ["torch.ops.aten._to_copy"],
    "Inside a backward pass, FSDP would take a block's next forward for a recomputation, and lose its gradient.": [
        "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._training_state",
    ],
    "The estimator counts operations by name.": ["torch.ops.aten._grouped_mm", "torch.ops.aten._unsafe_view"],
    "A check on a tiny model must destroy the groups that it made, and all that names them.": [
        "torch.distributed.distributed_c10d._world.pg_map",
        "torch.distributed.tensor.debug._clear_sharding_prop_cache()",
    ],
    "Just before FSDP reduces, a rank must add zeros for the gradients that it lacks, and no hook runs there.": [
        "torch.distributed.fsdp.FSDPModule._get_fsdp_state()",
        "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._fsdp_param_group",
    ],
    "A script's hooks must see the model's parameters, so they run around the stand-ins, and not in a trial.": [
        "torch.optim.Optimizer._optimizer_step_pre_hooks",
        "torch.optim.Optimizer._optimizer_step_post_hooks",
    ],
    "A scattered gradient of FSDP must stay a DTensor, and yet notice its first use.": [
        "torch.distributed.tensor.DTensor._local_tensor",
    ],
    "Only this tells whether a loop has unscaled its gradients.": ["torch.amp.GradScaler._per_optimizer_states"],
    "The simulator needs a schedule's order, and placing its transfers is most of the work of building one.": [
        "torch.distributed.pipelining.ScheduleZBVZeroBubble._prepare_schedule_with_comms(actions, format)",
    ],
    "Received activations must require a gradient, in whatever buffer they arrive.": [
        "torch.distributed.pipelining.PipelineStage._retrieve_recv_activations(fwd_chunk_id)",
    ],
    "A checkpoint's metadata is a pickle, in which only these and a few public classes are allowed.": [
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.serialization._get_layout",
    ],
    "A handler can be registered only for a new scheme, and Accelerate starts the process group with `env://`.": [
        "torch.distributed.rendezvous._rendezvous_handlers",
    ],
    "A packed layer has none of the tensors that bitsandbytes would add to a state dict.": [
        "torch.nn.Module._save_to_state_dict(destination, prefix, keep_vars)",
    ],
    "Only here is the torchao config of a layer known, and its weight still lazy.": [
        "transformers.integrations.torchao.TorchAoQuantize._quantize",
    ],
    "Scripts import `clip_grad_norm_` by name, so what it calls is wrapped, from the backward pass to the update.": [
        "torch.nn.utils.clip_grad._clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)",
    ],
}

# Private names that the package needs only on some of the supported releases. Each is checked where it applies.
PRIVATE_NAMES_OF_OTHER_RELEASES = {
    ("torch", "==2.11.*"): {
        "It holds each micro-batch to the size of the first.": [
            "torch.distributed.pipelining.PipelineStage._validate_fwd_input",
            "torch.distributed.pipelining.PipelineStage._validate_fwd_outputs",
        ],
        "It greets a neighbouring stage even on its own rank, which gloo cannot send to.": [
            "torch.distributed.pipelining.PipelineStage._get_init_p2p_neighbors_ops",
        ],
        "A process group, also the estimator's fake one, is called by these names.": [
            "torch.distributed.ProcessGroup._allgather_base",
            "torch.distributed.ProcessGroup._reduce_scatter_base",
        ],
    },
    ("python", "==3.13.*"): {"A path in a checkpoint's metadata is pickled under this name.": ["pathlib._local"]},
}

# These exist only in builds of torch that have NCCL, and are checked there.
PRIVATE_NAMES_WITH_NCCL = {
    "Only this shows that a rank waits for one of NCCL's calls.": ["torch._C._distributed_c10d._dump_nccl_trace_json"],
}

# Private attributes that a module of another library gives to a model's layers. They tell which layers are kernels.
SET_ON_LAYERS_BY = {
    # Saving undoes the conversions of loading, and would look them up again for each tensor.
    "transformers.core_model_loading": ["_weight_conversions"],
    "kernels._internals.layer.layer": ["_kernel_repo", "_kernel_funcs"],
}
SET_ON_LAYERS_BY |= {"accelerate.accelerator": ["_original_forward", "_is_accelerate_prepared"]}  # not for a copy

# Attributes with public names that the package replaces, for a while or on one object.
PATCHED = {
    "TRL's code sees the batch of all data ranks, what was computed before the step, and a teacher's whole head.": [
        "transformers.TrainingArguments.per_device_train_batch_size",
        "transformers.PreTrainedModel.get_output_embeddings",
        "transformers.Trainer.accelerator",
        "trl.trainer.grpo_trainer.pad",
        "trl.GRPOTrainer.pad_to_multiple_of",
        "trl.DPOTrainer.precompute_ref_logps",
        "trl.KTOTrainer.calculate_KL",
    ],
    "Of the ranks that share a batch, one calls the reward functions.": [
        "trl.GRPOTrainer.reward_funcs",
    ],
    "While a trainer of TRL's is built, no rank reads a whole model, and TRL's additions are fitted to shards.": [
        "trl.trainer.dpo_trainer.create_model_from_path",
        "trl.trainer.dpo_trainer.hash_module",
        "trl.trainer.dpo_trainer.add_fused_lm_head",
        "trl.trainer.dpo_trainer.get_act_offloading_ctx_manager",
        "trl.trainer.grpo_trainer.AutoModelForSequenceClassification",
    ],
    "The only way to make `from_pretrained` and `_init_weights` leave the values for later.": [
        "transformers.modeling_utils.safe_open",
        "transformers.integrations.mxfp4.convert_moe_packed_tensors(blocks, scales, dtype, rows_per_chunk)",
        "transformers.initialization.TORCH_INIT_FUNCTIONS",
    ],
    "A weight is quantized, or put together from a quantized file, only when a rank reads its shard.": [
        "transformers.modeling_utils.get_hf_quantizer",
        "transformers.integrations.bitsandbytes.Bnb4bitQuantize.convert",
        "transformers.integrations.bitsandbytes.Bnb8bitQuantize.convert",
        "transformers.integrations.bitsandbytes.Bnb4bitDeserialize.convert",
        "transformers.integrations.bitsandbytes.Bnb8bitDeserialize.convert",
        "transformers.integrations.torchao.TorchAoDeserialize.convert",
        "transformers.quantizers.base.HfQuantizer.is_serializable",
    ],
    "`install()` must reach subclasses and parsers that exist already. It also replaces each overridden method.": [
        "transformers.Trainer.__init_subclass__",
        "transformers.HfArgumentParser.parse_known_args(args, namespace)",
        "transformers.HfArgumentParser.parse_dict(args, allow_extra_keys)",
    ],
    "Under a launcher, an error that nobody catches and a bad flag are reported once for all ranks.": [
        "sys.excepthook",
        "argparse.ArgumentParser.error",
        "argparse.ArgumentParser.exit",
    ],
    "They give their timeout only to a process group that they start, and the runner's may be running by then.": [
        "transformers.TrainingArguments.__post_init__()",
        "accelerate.Accelerator.__init__",
        "accelerate.PartialState.__init__",
    ],
    "A stock method runs with our collator, step or gather, or with arguments that load without this package.": [
        "transformers.Trainer.data_collator",
        "transformers.Trainer.prediction_step",
        "transformers.Trainer.gather_function",
        "transformers.Trainer.args",
        "transformers.TrainingArguments.push_to_hub",
    ],
    "The engine weights the loss, which must not scale itself too.": [
        "transformers.Trainer.current_gradient_accumulation_steps",
        "transformers.TrainingArguments.average_tokens_across_devices",
    ],
    "A loss that was written for DDP sees a world of one process.": [
        "transformers.TrainingArguments.distributed_state",
        "transformers.TrainingArguments.local_rank",
        "transformers.Trainer.is_world_process_zero",
    ],
    "Blocks are compiled one by one, a scheduler steps once, and the scaler must see the global norm.": [
        "accelerate.utils.TorchDynamoPlugin.backend",
        "accelerate.scheduler.AcceleratedScheduler.split_batches",
        "accelerate.optimizer.AcceleratedOptimizer.param_groups",
    ],
    "A dry run keeps no cache, and has the router loss that TRL will ask for.": [
        "transformers.MixtralConfig.use_cache",
        "transformers.MixtralConfig.output_router_logits",
    ],
    "On one model, they run the collectives or refuse what would see only one rank's shards.": [
        "torch.nn.Module.forward",
        "torch.nn.Module.parameters",
        "torch.nn.Module.named_parameters",
        "transformers.PreTrainedModel.save_pretrained",
        "transformers.GenerationMixin.generate",
        "peft.LoraModel.merge_and_unload",
        "peft.LoraModel.unload",
    ],
    "Ranks that used different parameters must reduce the same ones.": [
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup.post_backward",
    ],
    "A pipeline reduces one unit at a time, in an order that all ranks keep.": [
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup.reduce_grads",
    ],
    "An optimizer passes over the parameters that other ranks update.": ["torch.Tensor.grad"],
    "A script's callbacks run one by one, so that each sees whole weights and an error can name it.": [
        "transformers.trainer_callback.CallbackHandler.call_event(event, args, state, control, kwargs)",
    ],
    "Ranks that share a model must all run an evaluator, on the same texts.": [
        "sentence_transformers.base.trainer.distributed_evaluation",
    ],
    "A dry run leaves out the one scale by position that context parallelism corrects.": [
        "transformers.Llama4TextConfig.attn_temperature_tuning",
    ],
    "The Trainer's records take each rank for a replica, with all parameters and a batch of its own.": [
        "transformers.trainer.get_model_param_count(model, trainable_only)",
        "transformers.trainer.speed_metrics(split, start_time, num_samples, num_steps, num_tokens)",
        "transformers.modelcard.extract_hyperparameters_from_trainer(trainer)",
        "transformers.PreTrainedModel.num_parameters",
        "transformers.PreTrainedModel.get_memory_footprint",
        "peft.PeftModel.get_nb_trainable_parameters",
    ],
    "An optimizer's groups must not depend on where the experts lie.": ["transformers.trainer.has_mixed_dtensor"],
    "A check on a tiny model runs without TF32.": [
        "torch.backends.cuda.matmul.fp32_precision",
        "torch.backends.cudnn.allow_tf32",
    ],
    "While a fused loss runs, the head's `weight` is a property that all-gathers it.": ["torch.nn.Linear.__class__"],
    "torch 2.11 cannot be told to keep a group's ranks in the given order.": ["builtins.sorted"],
}

TENSOR_SUBCLASSES_AND_MODES = {
    "LazyTensor": "Transformers loads and initialises a model as usual, and each rank then reads only its shards.",
    "_Castable": "PEFT widens each parameter of a quantized model through its `data`, and none is read for that.",
    "LazyLogits": "A model's own `forward` calls its head, and the loss is still computed in chunks.",
    "_SdpaKernels": "Selective checkpointing must hand a kept result to autograd, also from inside a compiled block.",
    "_WithoutDropout": "A dry run in training mode shows whether an MLP treats each token alone, if nothing is drawn.",
    "ItemCount": "It shows whether a loss divides by `num_items_in_batch`.",
    "SealedParameter": "A loss may count or freeze the parameters of a sharded model, but not read them.",
    "_Loss": "It tells the loss from the predictions, in the one function that gathers both.",
    "FakeWeights": "A dry run of a model's own `forward`, with no weight read.",
    "_Tracer": "A dry run that finds what crosses the boundaries of pipeline stages.",
    "_CountWatcher": "A dry run that finds scales by position, which context parallelism would get wrong.",
    "_TargetWatcher": "A dry run that finds whether a loss shifts its labels.",
    "WeightWatcher": "A loss that reads a shard of a weight is refused.",
    "LossTracer": "It follows a user's loss from the model's outputs, to see what it divides by.",
    "_SharedGradients": "A hook that sees all tokens may use a weight whose gradient is summed over their shards.",
    "_MeanOverRanks": "Mamba-2's own norm runs on a part of a group, and only its mean is all-reduced.",
    "_Weights": "It shows whether a block uses a weight on a shard of the tokens, outside the weight's own layer.",
    "_Pointwise": "It shows whether a hook treats all values alike, and so may run on a shard.",
    "AsWhole": "A script's callbacks and hooks compute with whole weights, though a rank holds shards.",
    "Reduced": "A callback that was written for FSDP2 calls `full_tensor` on a norm.",
    "_Scattered": "With `shard_optimizer`, gradients are all-gathered only if a script uses them.",
    "_NoCollectives": "A trial finds an optimizer that communicates, before it can leave other ranks waiting.",
    "PendingOutput": "Shared experts that a model calls first still run while tokens travel.",
    "RouterTerm": "Each rank has the whole router loss, and takes its share where it is added to a sum.",
    "OpCounter": "The estimator counts FLOPs and activations in a model's own `forward`.",
    "_AlwaysFused": "The estimator counts attention as a GPU would run it.",
}

# These look foreign to the scan. But for the last, they are attributes that we add to other libraries' objects.
OUR_OWN = {
    *("_parallel", "_parallel_notes", "_takes_layout", "_hf_parallel", "_hf_parallel_compiled"),
    *("_hf_parallel_shard_of", "_derives_from", "_is_count", "_whole_head", "_config"),
    *("_hf_parallel_like", "_hf_parallel_from", "_hf_parallel_other"),
    *("_parallel_adapter", "_given_generation_sizes"),
    "_hooks",  # a part of a name
    "_saving",  # a folder
}
