# Learns any folder of clips in minutes, on a CPU and with no download. So it trains without LPIPS, and as there is no
# per-frame VAE to start from, it trains both halves at once.
config_version: 1
family: opensora-vae

model:
  preset: tiny
data:
  image_size: [32, 32]
  num_frames: 4
  num_parallel_workers: 1
optimizer:
  start_learning_rate: 2e-3
  scheduler: cosine_decay
  warmup_steps: 20
  betas: [0.9, 0.95]
  use_ema: false
run:
  train_steps: 1500
validation:
  val_steps: 250
