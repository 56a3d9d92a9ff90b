base: base.yaml
family: opensora-vae

model:
  freeze_vae_2d: true
loss:
  loss_type: l2
  pixel_loss_weight: 0
  feature_loss_weight: 1
  kl_loss_weight: 1e-6
lengths:
  mixed_image_ratio: 0.2  # so that an image encodes like the beginning of a clip
data:
  batch_size: 4
optimizer:
  start_learning_rate: 2e-3
run:
  train_steps: 600
