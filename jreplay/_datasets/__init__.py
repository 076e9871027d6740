"""Buffers filled from recorded datasets."""
