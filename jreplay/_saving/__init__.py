"""Checkpoints. docs/checkpoints.md describes the stored form, which every release must read."""
