# Stage 2 drops the identity term. Like upstream's preset, it also trains the per-frame encoder, whose latents are the
# target; --freeze_vae_2d True trains the temporal VAE alone, as upstream's report describes it.
base: stage1.yaml

model:
  pretrained_model_path: outputs/vae-stage1
  freeze_vae_2d: false
loss:
  identity_loss_weight: 0
run:
  train_steps: 260000
