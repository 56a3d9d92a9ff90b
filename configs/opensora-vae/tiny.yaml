# Learns any folder of clips in minutes, on a CPU and with no download. So it trains without LPIPS, and as there is no
# per-frame VAE to start from, it trains both halves at once.
config_version: 1
family: opensora-vae

runtime:
  cpu_threads: 1  # more gain little here
model:
  preset: tiny
  vae_2d: {block_out_channels: [16, 32, 32], norm_num_groups: 2}
loss:
  loss_type: l2
data:
  image_size: [16, 16]
  num_frames: 4
  batch_size: 4
  drop_remainder: true
  max_lost_share: 0.4  # a trial may use a table with some broken files
  num_parallel_workers: 1
optimizer:
  start_learning_rate: 6e-4
  scheduler: cosine_decay
  warmup_steps: 20
  betas: [0.9, 0.95]
  use_ema: false
run:
  train_steps: 4000
  ckpt_save_steps: 3990
validation:
  val_steps: 1000
