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
family: "opensora-v1-2"
run:
  output_path: null
  seed: 42
  train_steps: 100
  epochs: null
  use_recompute: false
  log_interval: 1
  ckpt_save_steps: 50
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
    "32":
      "1": [1.0, 2]
      "5": [1.0, 2]
      "17": [1.0, 2]
  image_size: null
  num_frames: 51
  batch_size: 1
  target_fps: null
  frame_stride: 1
  random_stride: false
  transform_name: resize_crop
  drop_remainder: false
  short_clips: repeat_last
  views_per_clip: 2
  cache_folder: null
  text_embed_folder: null
  vae_latent_folder: null
  video_backend: av
  num_parallel_workers: 1
  prefetch_size: 4
  decode_timeout: 60.0
  max_bad_clips: null
optimizer:
  start_learning_rate: 0.001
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
  use_ema: true
  ema_decay: 0.9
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
model:
  pretrained_model_path: null
  preset: tiny
  depth: null
  hidden_size: null
  num_heads: null
  model_max_length: null
  freeze_y_embedder: false
  only_train_temporal: false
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
vae:
  vae_checkpoint: "random:tiny"
  vae_dtype: auto
  vae_micro_batch_size: 64
text:
  t5_model_name_or_path: "random:tiny"
  t5_dtype: fp32
  clean_captions: true
flow:
  class_dropout_prob: 0.1
  mask_ratios:
    image_head: 0.1
    random: 0.05
    identity: 0.85
  sample_method: "logit-normal"
  logit_loc: 0.0
  logit_scale: 1.0
  use_timestep_transform: true
