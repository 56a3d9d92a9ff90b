base: base.yaml

model:
  model_path: THUDM/CogVideoX1.5-5B-I2V
data:
  train_resolution: 81x768x1360
preview:
  gen_fps: 16
