base: base.yaml

model:
  model_path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
lora:
  lora_rank: 32
data:
  target_fps: 24
  side_multiple: 32
  bucket_config:
    480p: {1: [1.0, 4], 25: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1], 121: [1.0, 1]}
    720p: {1: [1.0, 4], 25: [1.0, 1], 49: [1.0, 1], 81: [1.0, 1], 121: [1.0, 1]}
noise:
  flow_shift: 5
  first_frame_probability: 0.2
