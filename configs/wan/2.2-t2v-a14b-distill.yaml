base: base-distill.yaml

model:
  model_path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  expert: both
  expert_turn: 100
data:
  image_size: [720, 1280]
  num_frames: 81
parallel:
  zero_stage: 1  # each card holds the frozen model; smaller cards need 3
  sequence_parallel_shards: 8
