base: tiny-t2v.yaml

model:
  preset: 1.5-i2v
  transformer:
    {num_layers: 2, num_attention_heads: 4, attention_head_dim: 16, time_embed_dim: 32, text_embed_dim: 64,
     max_text_seq_length: 16, in_channels: 8, out_channels: 4, ofs_embed_dim: 32}
