# On each node, with its own RANK from 0, and with --num_processes counting all nodes' GPUs:
# accelerate launch --config_file train/nodes.yaml --num_machines 2 --num_processes 16 \
#   --machine_rank RANK --main_process_ip HOST_OF_NODE_0 train/eagle3.py recipe=...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static # so that node 0, which holds the checkpoints, is the same machine at every start
same_network: true
mixed_precision: "no" # the head enters autocast itself, over float32 weights
