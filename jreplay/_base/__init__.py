"""What every layer shares: pytrees, records, checks of input and random numbers."""
