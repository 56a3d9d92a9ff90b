"""The jobs that only the old port's scripts start."""
