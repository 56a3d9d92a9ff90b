# Stage 2: up to 480p video.
base: base.yaml

model:
  pretrained_model_path: hpcai-tech/OpenSora-STDiT-v2-stage2  # or your own stage 1 run
data:
  small_clips: drop  # as the published stage did
  short_clips: drop
  # resolution: {frames: [probability, batch size]}; docs/data.md explains the zeros.
  bucket_config:
    "144p": {1: [1.0, 48], 16: [1.0, 17], 32: [1.0, 9], 64: [1.0, 4], 128: [1.0, 1]}
    "256": {1: [0.8, 254], 16: [0.5, 17], 32: [0.5, 9], 64: [0.5, 4], 128: [0.5, 1]}
    "240p": {1: [0.1, 20], 16: [0.9, 17], 32: [0.8, 9], 64: [0.8, 4], 128: [0.8, 2]}
    "512": {1: [0.5, 86], 16: [0.2, 4], 32: [0.2, 2], 64: [0.2, 1], 128: [0.0, null]}
    "480p": {1: [0.4, 54], 16: [0.4, 4], 32: [0.0, null]}
    "720p": {1: [0.1, 20], 16: [0.1, 2], 32: [0.0, null]}
    "1024": {1: [0.3, 20]}
    "1080p": {1: [0.4, 8]}
