"""Moves the bytes: memory, uploads, graphs and sampling for the plans that the core makes."""
