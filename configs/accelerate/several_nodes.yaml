# Two machines with 8 ranks each. Run this on each, with its number and the address of machine 0:
#   accelerate launch --config_file configs/accelerate/several_nodes.yaml --machine_rank 0 --main_process_ip ADDRESS \
#     recipes/llama.py --parallel_config configs/tp2_cp2_pp2.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no" # The training arguments choose it.
dynamo_config:
  dynamo_backend: "no"
use_cpu: false
