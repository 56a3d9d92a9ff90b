# Stage 3 trains both VAEs on pixels, at random lengths.
base: stage2.yaml

runtime:
  dynamic_shapes: true  # or each of the 33 lengths would compile a graph
model:
  pretrained_model_path: outputs/vae-stage2
  vae_micro_batch_size: 7
loss:
  pixel_loss_weight: 1
  feature_loss_weight: 0
  perceptual_loss_weight: 0.1
  kl_loss_weight: 1e-6
lengths:
  mixed_image_ratio: 0
  random_lengths: true
data:
  num_frames: 33
run:
  train_steps: 540000
validation:
  eval_lpips: true
