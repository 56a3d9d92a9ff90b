"""Ranks and every collective."""
