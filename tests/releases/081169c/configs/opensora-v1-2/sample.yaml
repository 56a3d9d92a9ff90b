config_version: 1
runtime:
  device_target: auto
  mode: 0
  jit_level: O0
  max_device_memory: null
  dtype: auto
  enable_flash_attention: null
  fast_kernels: true
  dynamic_shapes: null
  cpu_threads: null
  deterministic: false
sampling:
  ckpt_path: "hpcai-tech/OpenSora-STDiT-v3"
  ckpt_path_2: null
  use_ema: true
  lora_path: null
  lora_strength: 1.0
  lora_path_2: null
  lora_strength_2: null
  captions: []
  prompt_path: null
  text_embed_folder: null
  output_path: samples
  save_latent: false
  use_vae_decode: true
  save_format: null
  num_samples: 1
  batch_size: 1
  seed: 42
  sampling_steps: 30
  fast: false
  guidance_scale: 7.0
  dynamic_guidance: false
  aes: 6.5
  flow: null
  camera_motion: null
video:
  resolution: "720p"
  aspect_ratio: "9:16"
  num_frames: "2s"
  fps: 24.0
conditioning:
  reference_path: []
  mask_strategy: []
  loop: 1
  condition_frame_edit: 0.0
  align: null
reuse:
  teacache_threshold: null
  teacache_polynomial: []
  computed_steps: []
vae:
  vae_dtype: auto
  vae_micro_batch_size: 4
  vae_tile_size: null
text: {}
parallel:
  use_parallel: null
  sequence_parallel_shards: 1
  split_guidance: false
