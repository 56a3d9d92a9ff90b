base: base.yaml
family: opensora-v1-2

model:
  preset: tiny
  num_heads: 8
  model_max_length: 8
vae:
  vae_micro_batch_size: 9
text:
  t5_model_name_or_path: random:tiny
flow:
  use_timestep_transform: false
  mask_ratios: {image_head: 0.05}
  logit_loc: 1.3  # colour and direction are decided at high noise
data:
  batch_size: 16
optimizer:
  start_learning_rate: 4e-3
run:
  train_steps: 1500
  ckpt_save_steps: 500
validation:
  val_steps: 500
preview:
  preview_guidance_scale: 1.5
