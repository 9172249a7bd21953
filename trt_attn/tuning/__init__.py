"""Finds the fastest bundle and settings within a quality budget."""
