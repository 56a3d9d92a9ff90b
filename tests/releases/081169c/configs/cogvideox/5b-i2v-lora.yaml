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
family: cogvideox
run:
  output_path: null
  seed: 42
  train_steps: null
  epochs: 10
  use_recompute: true
  log_interval: 1
  ckpt_save_steps: 200
  ckpt_save_epochs: null
  ckpt_save_minutes: null
  ckpt_max_keep: 10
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
  image_size: [480, 720]
  num_frames: 49
  batch_size: 1
  target_fps: null
  frame_stride: 1
  random_stride: false
  transform_name: stretch
  drop_remainder: false
  short_clips: repeat_last
  views_per_clip: 1
  cache_folder: null
  text_embed_folder: null
  vae_latent_folder: null
  video_backend: av
  num_parallel_workers: 2
  prefetch_size: 4
  decode_timeout: 60.0
  max_bad_clips: null
  data_root: null
  image_column: null
  train_resolution: "49x480x720"
optimizer:
  start_learning_rate: 2.0e-05
  end_learning_rate: 0.0
  scheduler: constant
  warmup_steps: 100
  decay_steps: null
  betas: [0.9, 0.95]
  optim_eps: 1.0e-08
  weight_decay: 0.0001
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
  val_steps: 200
  val_epochs: null
  val_batches: 8
  num_eval_timesteps: 5
model:
  pretrained_model_path: null
  model_path: "THUDM/CogVideoX-5b-I2V"
  preset: null
  transformer: {}
  vae_checkpoint: null
  vae_dtype: auto
  t5_model_name_or_path: null
  t5_dtype: auto
  model_type: null
  enable_tiling: true
  invert_image_scale: false
preview:
  preview_prompts: []
  preview_images: []
  preview_size: null
  preview_steps: 50
  preview_guidance_scale: null
  validation_dir: null
  validation_prompts: "prompts.txt"
  validation_images: "images.txt"
  gen_fps: 8
tuning:
  lora_rank: null
  training_type: lora
  rank: 128
  lora_alpha: 64.0
  target_modules: [to_q, to_k, to_v, "to_out.0"]
