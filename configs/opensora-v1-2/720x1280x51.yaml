# Fine-tuning at one size, with stage 3's settings. The graph has static shapes, unless some clips are shorter.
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
  image_size: [720, 1280]
  num_frames: 51
  batch_size: 1
