"""Where to snapshot and what to evict. It sees no reference counts, so it cannot be incorrect."""
