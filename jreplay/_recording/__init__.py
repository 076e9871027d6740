"""Gymnasium wrappers that store what passes through them. `target` needs no Gymnasium."""
