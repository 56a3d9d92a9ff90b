base: tiny-t2v.yaml

model:
  preset: 2.1-vace-1.3b
  transformer:
    {num_layers: 3, num_attention_heads: 3, attention_head_dim: 18, ffn_dim: 128, freq_dim: 32, text_dim: 64,
     text_len: 16, in_channels: 4, out_channels: 4, vace_layers: [0, 2], vace_in_channels: 72}
branch:
  branch_only: false  # since the main blocks are new too
data:
  bucket_config: {"32x64": {1: [1.0, 1], 9: [1.0, 1]}}
