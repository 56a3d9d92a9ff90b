base: base.yaml

model:
  model_path: THUDM/CogVideoX-5b-I2V
data:
  train_resolution: 49x480x720
preview:
  gen_fps: 8
