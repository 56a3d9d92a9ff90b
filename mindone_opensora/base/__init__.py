"""Errors, files and random numbers: what every other package needs."""
