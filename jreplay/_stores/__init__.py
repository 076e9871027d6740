"""Where the data lives. A store keeps a `Ring` of entries and the columns behind them."""
