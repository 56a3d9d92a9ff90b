base: tiny-i2v.yaml

model:
  preset: 2.1-flf2v-14b-720p
  transformer:
    {num_layers: 2, num_attention_heads: 3, attention_head_dim: 18, ffn_dim: 128, freq_dim: 32, text_dim: 64,
     text_len: 16, in_channels: 12, out_channels: 4, image_dim: 32, added_kv_proj_dim: 54, pos_embed_seq_len: 10}
