"""Checkpoints. docs/formats.md describes the stored form, which every release must read."""
