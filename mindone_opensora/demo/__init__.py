"""The demo: drawn clips, the stages that learn them, and their pictures."""
