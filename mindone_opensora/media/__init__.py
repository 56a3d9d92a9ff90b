"""Reading, resizing and writing videos and images."""
