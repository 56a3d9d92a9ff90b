base: base.yaml

model:
  model_path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
lora:
  lora_rank: 32
data:
  bucket_config:
    480p: {17: [1.0, 1], 33: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1]}
parallel:
  zero_stage: 1  # each card holds the frozen model; smaller cards need 3
  sequence_parallel_shards: 8
run:
  use_recompute: auto
