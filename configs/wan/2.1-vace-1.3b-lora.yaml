# Adapts the branch. A row without a control, a mask or references gets controls that are made of its clip.
base: base.yaml

model:
  model_path: Wan-AI/Wan2.1-VACE-1.3B-diffusers
lora:
  lora_rank: 32
data:
  bucket_config:
    480p: {1: [1.0, 1], 17: [1.0, 1], 33: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1]}
