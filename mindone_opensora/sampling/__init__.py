"""Sampling for every diffusion family: settings, guidance, step reuse, references and loops."""
