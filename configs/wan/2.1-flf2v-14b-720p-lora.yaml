base: 2.1-i2v-14b-720p-lora.yaml

model:
  model_path: Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers
