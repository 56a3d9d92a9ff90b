base: tiny-t2v.yaml

model:
  preset: 2.2-ti2v-5b
  vae_checkpoint: random:tiny-2.2
data:
  target_fps: 24
  side_multiple: 32
noise:
  first_frame_probability: 0.5
