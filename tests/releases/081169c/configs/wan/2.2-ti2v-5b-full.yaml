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
family: wan
run:
  output_path: null
  seed: 42
  train_steps: null
  epochs: 20
  use_recompute: true
  log_interval: 1
  ckpt_save_steps: 250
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
  bucket_config:
    "480p":
      "1": [1.0, 4]
      "25": [1.0, 1]
      "49": [1.0, 1]
      "81": [1.0, 1]
      "121": [1.0, 1]
    "720p":
      "1": [1.0, 4]
      "25": [1.0, 1]
      "49": [1.0, 1]
      "81": [1.0, 1]
      "121": [1.0, 1]
  image_size: null
  num_frames: 81
  batch_size: 1
  target_fps: 24.0
  frame_stride: 1
  random_stride: false
  transform_name: resize_crop
  drop_remainder: false
  short_clips: drop
  views_per_clip: null
  cache_folder: "wan-cache"
  text_embed_folder: null
  vae_latent_folder: null
  video_backend: av
  num_parallel_workers: 2
  prefetch_size: 4
  decode_timeout: 60.0
  max_bad_clips: null
  side_multiple: 32
optimizer:
  start_learning_rate: 1.0e-05
  end_learning_rate: 0.0
  scheduler: constant
  warmup_steps: 20
  decay_steps: null
  betas: [0.9, 0.99]
  optim_eps: 1.0e-08
  weight_decay: 0.01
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
  zero_stage: 3
  offload_optimizer: false
  offload_parameters: false
validation:
  val_csv_path: null
  val_video_folder: null
  val_steps: 250
  val_epochs: null
  val_batches: 8
  num_eval_timesteps: 5
model:
  pretrained_model_path: null
  model_path: "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
  preset: null
  transformer: {}
  vae_checkpoint: null
  vae_dtype: auto
  t5_model_name_or_path: null
  t5_dtype: auto
  image_encoder_path: null
  expert: null
  boundary_ratio: null
  enable_tiling: false
  vae_tile_size: null
preview:
  preview_prompts: []
  preview_images: []
  preview_size: null
  preview_steps: 30
  preview_guidance_scale: null
lora:
  lora_rank: null
  lora_alpha: null
  lora_targets: []
noise:
  sample_method: "logit-normal"
  logit_loc: 0.0
  logit_scale: 1.0
  flow_shift: 5.0
  loss_weighting: none
  first_frame_probability: 0.2
