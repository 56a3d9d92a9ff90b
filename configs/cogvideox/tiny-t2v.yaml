# Trains a new, very small model on any clips, on a CPU and with no download. Both encoders are untrained, so its
# samples are not pictures. For a LoRA on the result, pass --training_type lora --pretrained_model_path RUN.
config_version: 1
family: cogvideox

runtime:
  cpu_threads: 1  # more gain little here
model:
  preset: 1.5-t2v
  transformer:
    {num_layers: 2, num_attention_heads: 4, attention_head_dim: 16, time_embed_dim: 32, text_embed_dim: 64,
     max_text_seq_length: 16, in_channels: 4, out_channels: 4}
  vae_checkpoint: random:tiny
  t5_model_name_or_path: random:tiny
tuning:
  training_type: sft
  rank: 8
  lora_alpha: 4
data:
  train_resolution: 9x32x48
  max_lost_share: 0.4  # a trial may use a table with some broken files
  num_parallel_workers: 1
preview:
  preview_steps: 4
optimizer:
  start_learning_rate: 1e-3
  use_ema: false
run:
  train_steps: 100
  ckpt_save_steps: 50
