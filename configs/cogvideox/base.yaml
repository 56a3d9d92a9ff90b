# What every full-size CogVideoX run shares. The hyperparameters are the defaults of upstream's trainer.
config_version: 1
family: cogvideox

optimizer:
  start_learning_rate: 2e-5
  warmup_steps: 100
  betas: [0.9, 0.95]
  weight_decay: 1e-4
  use_ema: false
run:
  epochs: 10
  use_recompute: true
  ckpt_save_steps: 200
  ckpt_max_keep: 10
validation:
  val_steps: 200
