"""Checkpoints and datasets."""
