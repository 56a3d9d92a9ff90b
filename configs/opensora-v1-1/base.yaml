# What every full-size Open-Sora 1.1 run shares. The hyperparameters are those of the released model.
config_version: 1
family: opensora-v1-1

runtime:
  jit_level: O1
vae:
  vae_checkpoint: stabilityai/sd-vae-ft-ema
text:
  t5_model_name_or_path: DeepFloyd/t5-v1_1-xxl
  t5_dtype: bf16  # it shares the card with the model, unless the embeddings are cached
diffusion:
  mask_ratios:
    identity: 0.75
    quarter_random: 0.025
    quarter_head: 0.025
    quarter_tail: 0.025
    quarter_head_tail: 0.05
    image_random: 0.025
    image_head: 0.025
    image_tail: 0.025
    image_head_tail: 0.05
data:
  frame_stride: 3
optimizer:
  start_learning_rate: 2e-5
  max_grad_norm: 1.0
  ema_decay: 0.9999
parallel:
  zero_stage: 2
run:
  use_recompute: true
  epochs: 1000
  ckpt_save_steps: 500
