# Learns any folder of clips in minutes, on a CPU and with no download. So it trains without LPIPS.
config_version: 1
family: causalvae

runtime:
  cpu_threads: 1  # more gain little here
model:
  preset: tiny
loss:
  loss_type: l2
adversarial:
  disc_start: 961
  disc_channels: 8
  disc_weight: 0.1
data:
  image_size: [16, 16]
  num_frames: 5
  batch_size: 2
  drop_remainder: true
  max_lost_share: 0.4  # a trial may use a table with some broken files
  num_parallel_workers: 1
optimizer:
  start_learning_rate: 5e-4
  scheduler: cosine_decay
  end_learning_rate: 5e-5
  warmup_steps: 20
  betas: [0.9, 0.95]
  ema_decay: 0.95
run:
  train_steps: 1000
  ckpt_save_steps: 980
validation:
  val_steps: 500
