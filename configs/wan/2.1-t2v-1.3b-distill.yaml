base: base-distill.yaml

model:
  model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
data:
  image_size: [480, 832]
  num_frames: 81
