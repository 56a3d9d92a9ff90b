"""What a run minimises, with which networks and optimizers."""
