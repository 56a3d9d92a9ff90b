# Learns any folder of clips in minutes, on a CPU and with no download. So it trains without LPIPS.
config_version: 1
family: causalvae

model:
  preset: tiny
adversarial:
  disc_start: 501
  disc_channels: 8
  disc_weight: 0.1
data:
  image_size: [32, 32]
  num_frames: 5
  num_parallel_workers: 1
optimizer:
  start_learning_rate: 1e-3
  scheduler: cosine_decay
  end_learning_rate: 5e-5
  warmup_steps: 20
  betas: [0.9, 0.95]
  ema_decay: 0.95
run:
  train_steps: 600
  ckpt_save_steps: 550
validation:
  val_steps: 100
