# Trains a new, very small model on any clips, on a CPU and with no download. The encoders are untrained, so its
# samples are not pictures. For a LoRA on the result, pass --lora_rank 8 --pretrained_model_path RUN.
config_version: 1
family: wan

runtime:
  cpu_threads: 1  # more gain little here
model:
  preset: 2.1-t2v-1.3b
  transformer:
    {num_layers: 2, num_attention_heads: 3, attention_head_dim: 18, ffn_dim: 128, freq_dim: 32, text_dim: 64,
     text_len: 16, in_channels: 4, out_channels: 4}
  vae_checkpoint: random:tiny
  t5_model_name_or_path: random:tiny
data:
  bucket_config: {"32x64": {1: [1.0, 2], 9: [1.0, 1]}}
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
