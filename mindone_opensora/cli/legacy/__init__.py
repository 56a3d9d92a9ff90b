"""The old port's scripts and configs, and upstream's Python configs, translated into today's options."""
