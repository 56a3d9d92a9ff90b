# The released model's sampling settings, for `mindone-opensora sample -c`.
config_version: 1

runtime:
  jit_level: O0  # compiles sooner, which counts for more in a short job
sampling:
  ckpt_path: hpcai-tech/OpenSora-STDiT-v3
  sampling_steps: 30
  guidance_scale: 7.0
  aes: 6.5
video:
  resolution: 720p
  aspect_ratio: "9:16"
  num_frames: 2s
  fps: 24
