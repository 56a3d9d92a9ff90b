# The released model's sampling settings, for `mindone-opensora sample -c`.
config_version: 1

runtime:
  jit_level: O0  # compiles sooner, which counts for more in a short job
sampling:
  ckpt_path: hpcai-tech/OpenSora-STDiT-v2-stage3
  sampler: ddpm
  sampling_steps: 100
  guidance_scale: 7.0
  guidance_channels: 3
video:
  image_size: [240, 426]
  num_frames: 16
  fps: 24  # the model was trained on every third frame, so files play at 8
