"""Decides what each step computes. Works in integers and imports no torch."""
