# accelerate launch --config_file train/zero1.yaml --num_processes 8 train/eagle3.py recipe=...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: # clipping and accumulation come from the recipe
  zero_stage: 1
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard # on several nodes, each runs its own launcher
num_machines: 1
num_processes: 2
mixed_precision: "no" # the head enters autocast itself, over float32 weights
