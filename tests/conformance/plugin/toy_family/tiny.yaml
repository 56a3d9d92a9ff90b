family: toy
vae_checkpoint: random:tiny
t5_model_name_or_path: random:tiny
vae_micro_batch_size: 64
short_clips: repeat_last
views_per_clip: 1
start_learning_rate: 1e-3
max_lost_share: 0.4
