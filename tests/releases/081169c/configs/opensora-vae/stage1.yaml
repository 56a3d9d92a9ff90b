config_version: 1
runtime:
  device_target: auto
  mode: 0
  jit_level: O1
  max_device_memory: "55GB"
  dtype: auto
  enable_flash_attention: null
  fast_kernels: true
  dynamic_shapes: null
  cpu_threads: null
  deterministic: false
family: "opensora-vae"
run:
  output_path: null
  seed: 42
  train_steps: 380000
  epochs: null
  use_recompute: true
  log_interval: 1
  ckpt_save_steps: 1000
  ckpt_save_epochs: null
  ckpt_save_minutes: null
  ckpt_max_keep: 3
  compile_cache: true
  profile: false
  trackers: []
  tracker_project: "mindone-opensora"
  resume: null
  accept_changes: false
data:
  csv_path: null
  video_folder: null
  video_column: null
  caption_column: null
  table_encoding: null
  use_ranges: true
  filter_data: false
  bucket_config: null
  image_size: [256, 256]
  num_frames: 17
  batch_size: 1
  target_fps: null
  frame_stride: 1
  random_stride: false
  transform_name: resize_crop
  drop_remainder: false
  short_clips: drop
  views_per_clip: null
  cache_folder: null
  text_embed_folder: null
  vae_latent_folder: null
  video_backend: av
  num_parallel_workers: 2
  prefetch_size: 4
  decode_timeout: 60.0
  max_bad_clips: null
optimizer:
  start_learning_rate: 1.0e-05
  end_learning_rate: 0.0
  scheduler: constant
  warmup_steps: 0
  decay_steps: null
  betas: [0.9, 0.999]
  optim_eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_accumulation_steps: 1
  loss_scaler_type: auto
  init_loss_scale: null
  loss_scale_factor: 2.0
  scale_window: 2000
  max_skipped_updates: 20
  use_ema: false
  ema_decay: 0.99
parallel:
  use_parallel: null
  sequence_parallel_shards: 1
  zero_stage: 0
  offload_optimizer: false
  offload_parameters: false
validation:
  val_csv_path: null
  val_video_folder: null
  val_steps: 500
  val_epochs: null
  val_batches: 8
  num_eval_timesteps: 5
  val_image_size: null
  val_num_frames: null
  val_frame_stride: null
  val_batch_size: null
  val_transform_name: null
  val_videos: 2
  eval_lpips: false
model:
  pretrained_model_path: "PixArt-alpha/pixart_sigma_sdxlvae_T5_diffusers/vae"
  preset: null
  vae_micro_batch_size: 6
  vae_2d: {}
  vae_temporal: {}
  freeze_vae_2d: true
loss:
  loss_type: l1
  kl_loss_weight: 0.0
  perceptual_loss_weight: 0.0
  pixel_loss_weight: 0.0
  feature_loss_weight: 1.0
  identity_loss_weight: 1.0
  frame_loss_weight: 0.0
  thumbnail_loss_weight: 0.0
lpips:
  vgg_checkpoint: "timm/vgg16.tv_in1k"
  lpips_linear_path: null
lengths:
  mixed_image_ratio: 0.2
  random_lengths: false
