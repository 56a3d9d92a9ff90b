base: 2.1-vace-1.3b-lora.yaml

model:
  model_path: Wan-AI/Wan2.1-VACE-14B-diffusers
data:
  bucket_config:
    480p: {1: [1.0, 1], 17: [1.0, 1], 33: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1]}
    720p: {1: [1.0, 1], 17: [1.0, 1], 33: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1]}
parallel:
  zero_stage: 3  # the frozen model alone has 32 GiB
  sequence_parallel_shards: 8
