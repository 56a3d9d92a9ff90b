# What all stages of `mindone-opensora demo` share. The command adds the clips that it draws, and the paths.
config_version: 1

data:
  image_size: [32, 32]
  num_frames: 9
  drop_remainder: true
  num_parallel_workers: 1
optimizer:
  scheduler: cosine_decay
  warmup_steps: 20
  betas: [0.9, 0.95]
  use_ema: false
run:
  ckpt_save_steps: null
  compile_cache: false
