base: base-distill.yaml

model:
  model_path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
data:
  image_size: [480, 832]
  num_frames: 81
parallel:
  zero_stage: 1  # each card holds the frozen model; smaller cards need 3
  sequence_parallel_shards: 8
