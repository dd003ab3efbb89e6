"""Copies in host memory."""
