"""Tools for looking into a training step."""
