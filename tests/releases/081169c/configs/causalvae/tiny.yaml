config_version: 1
runtime:
  device_target: auto
  mode: 0
  jit_level: O1
  max_device_memory: null
  dtype: auto
  enable_flash_attention: null
  fast_kernels: true
  dynamic_shapes: null
  cpu_threads: 1
  deterministic: false
family: causalvae
run:
  output_path: null
  seed: 42
  train_steps: 1000
  epochs: null
  use_recompute: false
  log_interval: 1
  ckpt_save_steps: 980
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
  image_size: [16, 16]
  num_frames: 5
  batch_size: 2
  target_fps: null
  frame_stride: 1
  random_stride: false
  transform_name: resize_crop
  drop_remainder: true
  short_clips: drop
  views_per_clip: null
  cache_folder: null
  text_embed_folder: null
  vae_latent_folder: null
  video_backend: av
  num_parallel_workers: 1
  prefetch_size: 4
  decode_timeout: 60.0
  max_bad_clips: null
optimizer:
  start_learning_rate: 0.0005
  end_learning_rate: 5.0e-05
  scheduler: cosine_decay
  warmup_steps: 20
  decay_steps: null
  betas: [0.9, 0.95]
  optim_eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_accumulation_steps: 1
  loss_scaler_type: auto
  init_loss_scale: null
  loss_scale_factor: 2.0
  scale_window: 2000
  max_skipped_updates: 20
  use_ema: true
  ema_decay: 0.95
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
  pretrained_model_path: null
  preset: tiny
  vae_micro_batch_size: null
  model_config_path: null
  freeze_encoder: false
loss:
  loss_type: l2
  kl_loss_weight: 1.0e-06
  perceptual_loss_weight: 0.0
  logvar_init: 0.0
lpips:
  vgg_checkpoint: "timm/vgg16.tv_in1k"
  lpips_linear_path: null
adversarial:
  disc_start: 961
  disc_weight: 0.1
  disc_loss: hinge
  disc_channels: 8
  disc_checkpoint: null
