"""Which positions are drawn. A sampler holds a distribution over positions and never sees data."""
