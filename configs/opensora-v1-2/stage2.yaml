# Stage 2: mostly 360p and 480p. To follow your own stage 1, pass its folder as --pretrained_model_path.
base: base.yaml

run:
  train_steps: 23000
flow:
  mask_ratios:
    random: 0.05
    interpolate: 0.005
    quarter_random: 0.005
    quarter_head: 0.005
    quarter_tail: 0.005
    quarter_head_tail: 0.005
    image_random: 0.025
    image_head: 0.05
    image_tail: 0.025
    image_head_tail: 0.025
data:
  small_clips: drop  # as the published stage did
  short_clips: drop
  # resolution: {frames: [probability, batch size]}; docs/data.md explains the pairs and the zeros.
  bucket_config:
    "144p": {1: [1.0, 475], 51: [1.0, 51], 102: [[1.0, 0.33], 27], 204: [[1.0, 0.1], 13], 408: [[1.0, 0.1], 6]}
    "256": {1: [0.4, 297], 51: [0.5, 20], 102: [[0.5, 0.33], 10], 204: [[0.5, 1.0], 5], 408: [[0.5, 1.0], 2]}
    "240p": {1: [0.3, 297], 51: [0.4, 20], 102: [[0.4, 0.33], 10], 204: [[0.4, 1.0], 5], 408: [[0.4, 1.0], 2]}
    "360p": {1: [0.5, 141], 51: [0.15, 8], 102: [[0.3, 0.5], 4], 204: [[0.3, 1.0], 2], 408: [[0.5, 0.5], 1]}
    "512": {1: [0.4, 141], 51: [0.15, 8], 102: [[0.2, 0.4], 4], 204: [[0.2, 1.0], 2], 408: [[0.4, 0.5], 1]}
    "480p": {1: [0.5, 89], 51: [0.2, 5], 102: [0.2, 2], 204: [0.1, 1]}
    "720p": {1: [0.1, 36], 51: [0.03, 1]}
    "1024": {1: [0.1, 36], 51: [0.02, 1]}
    "1080p": {1: [0.01, 5]}
    "2048": {1: [0.01, 5]}
