# What every full-size Open-Sora 1.2 run shares. The hyperparameters are those of the released model.
config_version: 1
family: opensora-v1-2

runtime:
  jit_level: O1
model:
  pretrained_model_path: hpcai-tech/OpenSora-STDiT-v3
  freeze_y_embedder: true
vae:
  vae_checkpoint: hpcai-tech/OpenSora-VAE-v1.2
text:
  t5_model_name_or_path: DeepFloyd/t5-v1_1-xxl
  t5_dtype: bf16  # it shares the card with the model, unless the embeddings are cached
optimizer:
  start_learning_rate: 1e-4
  optim_eps: 1e-15
  max_grad_norm: 1.0
  ema_decay: 0.99
parallel:
  zero_stage: 2
run:
  use_recompute: true
  ckpt_save_steps: 500
