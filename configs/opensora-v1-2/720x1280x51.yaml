# Fine-tuning at one size, so the graph has static shapes.
base: stage3.yaml

data:
  bucket_config: null
  image_size: [720, 1280]
  num_frames: 51
  batch_size: 1
