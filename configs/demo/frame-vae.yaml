base: base.yaml
family: opensora-vae

model:
  preset: tiny
  vae_2d: {block_out_channels: [8, 16, 32, 32], norm_num_groups: 2}
loss:
  loss_type: l2
  pixel_loss_weight: 0
  kl_loss_weight: 0
  frame_loss_weight: 1
data:
  num_frames: 1
  batch_size: 8
optimizer:
  start_learning_rate: 3e-3
run:
  train_steps: 900
