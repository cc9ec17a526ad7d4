"""Benchmarks. Each returns a report, and measures its ceilings in the same run."""
