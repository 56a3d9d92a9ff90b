base: base.yaml

model:
  model_path: THUDM/CogVideoX-2b
data:
  train_resolution: 49x480x720
preview:
  gen_fps: 8
runtime:
  dtype: fp16  # as it was trained
