"""Sampling for every diffusion family: prompts, settings, guidance and the one generator."""
