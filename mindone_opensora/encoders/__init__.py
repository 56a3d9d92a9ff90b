"""The networks that families share and freeze: T5, the per-frame VAE and LPIPS."""
