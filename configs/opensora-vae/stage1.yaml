# Stage 1 of Open-Sora 1.2's VAE: a new temporal VAE learns the latents of a frozen per-frame VAE.
config_version: 1
family: opensora-vae

model:
  pretrained_model_path: PixArt-alpha/pixart_sigma_sdxlvae_T5_diffusers/vae
  freeze_vae_2d: true
  vae_micro_batch_size: 6
loss:
  pixel_loss_weight: 0
  feature_loss_weight: 1
  identity_loss_weight: 1
  kl_loss_weight: 0
lengths:
  mixed_image_ratio: 0.2
data:
  image_size: [256, 256]
  num_frames: 17
optimizer:
  start_learning_rate: 1e-5
  use_ema: false
run:
  train_steps: 380000
  use_recompute: true
  ckpt_save_steps: 1000
