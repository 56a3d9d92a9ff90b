base: base-distill.yaml

model:
  model_path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
data:
  image_size: [704, 1280]
  num_frames: 121
  target_fps: 24
noise:
  first_frame_probability: 0.2  # of a table's rows; a file of prompts names its own images
