"""`plait bench attention`."""
