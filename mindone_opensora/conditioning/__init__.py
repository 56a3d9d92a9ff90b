"""What a denoiser is given besides the text: one class for each kind."""
