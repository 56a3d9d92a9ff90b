"""Noising, the denoising loss and the solvers, for every family."""
