# Open-Sora-Plan v1.2's CausalVAE, with the settings of its example script. Pass --csv_path, --output_path and,
# to start from a CausalVAE or a per-frame VAE, --pretrained_model_path.
config_version: 1
family: causalvae

model:
  vae_micro_batch_size: 5
loss:
  perceptual_loss_weight: 1.0
adversarial:
  disc_start: 2000
data:
  image_size: [320, 320]
  num_frames: 25
  frame_stride: 2
  transform_name: crop
  short_clips: repeat_last
optimizer:
  start_learning_rate: 1e-5
  max_grad_norm: null
  ema_decay: 0.999
run:
  epochs: 100
  use_recompute: true
  ckpt_save_steps: 2000
validation:
  val_steps: 500
  val_batches: 50
  val_image_size: [256, 256]
  val_num_frames: 33
  val_frame_stride: 3
  val_transform_name: resize_crop
  eval_lpips: true
