base: base.yaml

model:
  model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
lora:
  lora_rank: 32
data:
  bucket_config:
    480p: {1: [1.0, 4], 17: [1.0, 1], 33: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1]}
