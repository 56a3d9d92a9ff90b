# Changes to a family's tiny config that make the suite quicker or harder. A family needs no entry.
opensora-v1-2: {depth: 1}
opensora-v1-1: {depth: 1}
cogvideox:
  # Two ranks cannot share three heads evenly. The second block reads what the text became.
  transformer:
    {num_layers: 2, num_attention_heads: 3, attention_head_dim: 16, time_embed_dim: 32, text_embed_dim: 64,
     max_text_seq_length: 16, in_channels: 8, out_channels: 4, ofs_embed_dim: 32}
wan: {target_fps: 22}  # most clips then keep 17 frames
# A VAE's loss is a sum over the clip, so its rounding noise is as much larger, and with it the epsilon that damps it.
opensora-vae:
  vae_2d: {block_out_channels: [8, 8], layers_per_block: 1, norm_num_groups: 2}
  vae_temporal: {filters: 8, channel_multipliers: [1, 1], temporal_downsample: [true], num_groups: 2}
  batch_size: 1
  optim_eps: 1.0e-3
causalvae:
  preset: null
  model_config_path: tests/smallest_causal_vae.json
  num_frames: 3
  batch_size: 1
  disc_start: 2
  optim_eps: 1.0e-3
