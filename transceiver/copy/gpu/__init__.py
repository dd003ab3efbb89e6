"""Copies on a GPU."""
