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
family: "opensora-v1-2"
run:
  output_path: null
  seed: 42
  train_steps: 15000
  epochs: null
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
  bucket_config:
    "144p":
      "1": [1.0, 475]
      "51": [1.0, 51]
      "102": [1.0, 27]
      "204": [1.0, 13]
      "408": [1.0, 6]
    "256":
      "1": [1.0, 297]
      "51": [0.5, 20]
      "102": [0.5, 10]
      "204": [0.5, 5]
      "408": [[0.5, 0.5], 2]
    "240p":
      "1": [1.0, 297]
      "51": [0.5, 20]
      "102": [0.5, 10]
      "204": [0.5, 5]
      "408": [[0.5, 0.4], 2]
    "360p":
      "1": [1.0, 141]
      "51": [0.5, 8]
      "102": [0.5, 4]
      "204": [0.5, 2]
      "408": [[0.5, 0.3], 1]
    "512":
      "1": [1.0, 141]
      "51": [0.5, 8]
      "102": [0.5, 4]
      "204": [0.5, 2]
      "408": [[0.5, 0.2], 1]
    "480p":
      "1": [1.0, 89]
      "51": [0.5, 5]
      "102": [0.5, 3]
      "204": [[0.5, 0.5], 1]
      "408": [0.0, null]
    "720p":
      "1": [0.3, 36]
      "51": [0.2, 2]
      "102": [0.1, 1]
      "204": [0.0, null]
    "1024":
      "1": [0.3, 36]
      "51": [0.1, 2]
      "102": [0.1, 1]
      "204": [0.0, null]
    "1080p":
      "1": [0.1, 5]
    "2048":
      "1": [0.05, 5]
  image_size: null
  num_frames: 51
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
  start_learning_rate: 0.0001
  end_learning_rate: 0.0
  scheduler: constant
  warmup_steps: 1000
  decay_steps: null
  betas: [0.9, 0.999]
  optim_eps: 1.0e-15
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_accumulation_steps: 1
  loss_scaler_type: auto
  init_loss_scale: null
  loss_scale_factor: 2.0
  scale_window: 2000
  max_skipped_updates: 20
  use_ema: true
  ema_decay: 0.99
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
  pretrained_model_path: "hpcai-tech/OpenSora-STDiT-v3"
  preset: null
  depth: null
  hidden_size: null
  num_heads: null
  model_max_length: null
  freeze_y_embedder: true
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
  vae_checkpoint: "hpcai-tech/OpenSora-VAE-v1.2"
  vae_dtype: auto
  vae_micro_batch_size: 4
text:
  t5_model_name_or_path: "DeepFloyd/t5-v1_1-xxl"
  t5_dtype: bf16
  clean_captions: true
flow:
  class_dropout_prob: 0.1
  mask_ratios:
    random: 0.01
    interpolate: 0.002
    quarter_random: 0.002
    quarter_head: 0.002
    quarter_tail: 0.002
    quarter_head_tail: 0.002
    image_random: 0.0
    image_head: 0.22
    image_tail: 0.005
    image_head_tail: 0.005
    identity: 0.75
  sample_method: "logit-normal"
  logit_loc: 0.0
  logit_scale: 1.0
  use_timestep_transform: true
