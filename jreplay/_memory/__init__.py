"""`Memory`: a stateful shell around the pure functions, for Python loops and notebooks."""
