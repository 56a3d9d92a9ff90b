# The recipe of `distill`, which adds the teacher, its encoders and its size. It follows LightX2V's for LoRAs.
config_version: 1
objective: distillation

lora:
  lora_rank: 64
data:
  drop_remainder: true
optimizer:
  start_learning_rate: 1e-4
  max_grad_norm: 10
  use_ema: false
run:
  train_steps: 5000  # of the critic; the student has a fifth of them
  use_recompute: true
  ckpt_save_steps: 250
validation:
  val_steps: 250
