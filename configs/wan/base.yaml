# What every full-size Wan run shares. `train` fills cache_folder first, and then needs no encoder on the card.
config_version: 1
family: wan

data:
  cache_folder: wan-cache  # entries are named by their contents, so runs of one model can share the folder
optimizer:
  warmup_steps: 20
  betas: [0.9, 0.99]
  weight_decay: 0.01
  use_ema: false
run:
  epochs: 20
  use_recompute: true
  ckpt_save_steps: 250
validation:
  val_steps: 250
