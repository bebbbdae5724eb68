# Two ranks on one machine: on GPUs if it has some, else on the CPU.
#   accelerate launch --config_file configs/accelerate/one_node.yaml recipes/llama.py --parallel_config pp=2
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no" # The training arguments choose it.
dynamo_config:
  dynamo_backend: "no"
use_cpu: false
