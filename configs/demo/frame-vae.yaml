base: base.yaml
family: opensora-vae

model:
  preset: tiny
  vae_2d: {block_out_channels: [16, 16, 16, 16], norm_num_groups: 2}
  vae_temporal: {filters: 24, channel_multipliers: [1, 1], temporal_downsample: [true]}
loss:
  loss_type: l2
  pixel_loss_weight: 0
  kl_loss_weight: 0
  frame_loss_weight: 1
  thumbnail_loss_weight: 64  # or it codes all colours along one line, and the denoiser's errors change them
data:
  num_frames: 1
  batch_size: 8
optimizer:
  start_learning_rate: 1.5e-3
run:
  train_steps: 400
