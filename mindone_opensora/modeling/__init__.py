"""What a family must supply, and the networks and loading code that families share."""
