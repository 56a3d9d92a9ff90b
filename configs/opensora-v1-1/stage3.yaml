# Stage 3: up to 720p video.
base: base.yaml

model:
  pretrained_model_path: hpcai-tech/OpenSora-STDiT-v2-stage3  # or your own stage 2 run
data:
  small_clips: drop  # as the published stage did
  short_clips: drop
  # resolution: {frames: [probability, batch size]}; docs/data.md explains the zeros.
  bucket_config:
    "144p": {1: [1.0, 200], 16: [1.0, 36], 32: [1.0, 18], 64: [1.0, 9], 128: [1.0, 4]}
    "256": {1: [0.8, 200], 16: [0.5, 22], 32: [0.5, 11], 64: [0.5, 6], 128: [0.8, 4]}
    "240p": {1: [0.8, 200], 16: [0.5, 22], 32: [0.5, 10], 64: [0.5, 6], 128: [0.5, 3]}
    "360p": {1: [0.5, 120], 16: [0.5, 9], 32: [0.5, 4], 64: [0.5, 2], 128: [0.5, 1]}
    "512": {1: [0.5, 120], 16: [0.5, 9], 32: [0.5, 4], 64: [0.5, 2], 128: [0.8, 1]}
    "480p": {1: [0.4, 80], 16: [0.6, 6], 32: [0.6, 3], 64: [0.6, 1], 128: [0.0, null]}
    "720p": {1: [0.4, 40], 16: [0.6, 3], 32: [0.6, 1], 96: [0.0, null]}
    "1024": {1: [0.3, 40]}
