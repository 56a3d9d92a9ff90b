# Stage 1: mostly 144p and 240p, starting from PixArt-alpha.
base: base.yaml

model:
  pretrained_model_path: PixArt-XL-2-1024-MS.pth  # download it from PixArt-alpha/PixArt-alpha
data:
  small_clips: drop  # as the published stage did
  short_clips: drop
  # resolution: {frames: [probability, batch size]}; docs/data.md explains the zeros.
  bucket_config:
    "144p": {1: [0.5, 48], 16: [1.0, 6], 32: [1.0, 3], 96: [1.0, 1]}
    "256": {1: [0.5, 24], 16: [0.5, 3], 48: [0.5, 1], 64: [0.0, null]}
    "240p": {16: [0.3, 2], 32: [0.3, 1], 64: [0.0, null]}
    "512": {1: [0.4, 12]}
    "1024": {1: [0.3, 3]}
