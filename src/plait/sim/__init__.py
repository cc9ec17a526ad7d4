"""The real scheduler and cache with no model behind them. Imports no torch."""
