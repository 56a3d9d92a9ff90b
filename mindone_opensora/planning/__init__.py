"""Estimates of a training step's memory."""
