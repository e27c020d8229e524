# accelerate launch --config_file examples/fsdp.yaml train.py env=hotpotqa
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"  # policy.dtype decides, so that the trainer computes as the sampler does
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false  # every rank samples, so every rank loads the weights
