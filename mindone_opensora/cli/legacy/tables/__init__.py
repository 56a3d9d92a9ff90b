"""What becomes of every old option, script by script."""
