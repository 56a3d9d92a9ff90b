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
family: "opensora-v1-1"
run:
  output_path: null
  seed: 42
  train_steps: null
  epochs: 1000
  use_recompute: true
  log_interval: 1
  ckpt_save_steps: 500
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
  image_size: null
  num_frames: 51
  batch_size: 1
  target_fps: null
  frame_stride: 3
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
  start_learning_rate: 2.0e-05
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
  ema_decay: 0.9999
parallel:
  use_parallel: null
  sequence_parallel_shards: 1
  zero_stage: 2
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
  preset: null
  depth: null
  hidden_size: null
  num_heads: null
  model_max_length: null
  freeze_y_embedder: false
  only_train_temporal: false
  qk_norm_legacy: null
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
  vae_checkpoint: "stabilityai/sd-vae-ft-ema"
  vae_dtype: auto
  vae_micro_batch_size: 4
text:
  t5_model_name_or_path: "DeepFloyd/t5-v1_1-xxl"
  t5_dtype: bf16
  clean_captions: true
diffusion:
  class_dropout_prob: 0.1
  mask_ratios:
    identity: 0.75
    quarter_random: 0.025
    quarter_head: 0.025
    quarter_tail: 0.025
    quarter_head_tail: 0.05
    image_random: 0.025
    image_head: 0.025
    image_tail: 0.025
    image_head_tail: 0.05
