"""What becomes of every old option, script by script."""

# The families that the old scripts and upstream's configs choose among.
V1_1, V1_2, VAE = "opensora-v1-1", "opensora-v1-2", "opensora-vae"
