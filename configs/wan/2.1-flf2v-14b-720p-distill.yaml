base: base-distill.yaml

model:
  model_path: Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers
data:
  image_size: [720, 1280]
  num_frames: 81
parallel:
  zero_stage: 1  # each card holds the frozen model; smaller cards need 3
  sequence_parallel_shards: 8
