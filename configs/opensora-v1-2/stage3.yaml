# Stage 3: up to 720p. To follow your own stage 2, pass its folder as --pretrained_model_path.
base: base.yaml

optimizer:
  warmup_steps: 1000
run:
  train_steps: 15000
flow:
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
data:
  small_clips: drop  # as the published stage did
  short_clips: drop
  # resolution: {frames: [probability, batch size]}; docs/data.md explains the pairs and the zeros.
  bucket_config:
    "144p": {1: [1.0, 475], 51: [1.0, 51], 102: [1.0, 27], 204: [1.0, 13], 408: [1.0, 6]}
    "256": {1: [1.0, 297], 51: [0.5, 20], 102: [0.5, 10], 204: [0.5, 5], 408: [[0.5, 0.5], 2]}
    "240p": {1: [1.0, 297], 51: [0.5, 20], 102: [0.5, 10], 204: [0.5, 5], 408: [[0.5, 0.4], 2]}
    "360p": {1: [1.0, 141], 51: [0.5, 8], 102: [0.5, 4], 204: [0.5, 2], 408: [[0.5, 0.3], 1]}
    "512": {1: [1.0, 141], 51: [0.5, 8], 102: [0.5, 4], 204: [0.5, 2], 408: [[0.5, 0.2], 1]}
    "480p": {1: [1.0, 89], 51: [0.5, 5], 102: [0.5, 3], 204: [[0.5, 0.5], 1], 408: [0.0, null]}
    "720p": {1: [0.3, 36], 51: [0.2, 2], 102: [0.1, 1], 204: [0.0, null]}
    "1024": {1: [0.3, 36], 51: [0.1, 2], 102: [0.1, 1], 204: [0.0, null]}
    "1080p": {1: [0.1, 5]}
    "2048": {1: [0.05, 5]}
