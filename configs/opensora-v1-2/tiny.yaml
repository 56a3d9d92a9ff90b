# Trains on any table of clips and images from 32x32 up, on a CPU and with no download.
# Both encoders are untrained, so this shows that the pipeline works; its samples are not pictures.
config_version: 1
family: opensora-v1-2

runtime:
  cpu_threads: 1  # more gain little here
model:
  preset: tiny
vae:
  vae_checkpoint: random:tiny
  vae_micro_batch_size: 64
text:
  t5_model_name_or_path: random:tiny
flow:
  mask_ratios: {image_head: 0.1, random: 0.05}
data:
  bucket_config:
    "32": {1: [1.0, 2], 5: [1.0, 2], 17: [1.0, 2]}
  short_clips: repeat_last
  views_per_clip: 2  # the same windows with and without a cache
  max_lost_share: 0.4  # a trial may use a table with some broken files
  num_parallel_workers: 1
optimizer:
  start_learning_rate: 1e-3
  ema_decay: 0.9
run:
  train_steps: 100
  log_interval: 1
  ckpt_save_steps: 50
