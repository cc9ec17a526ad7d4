"""Chosen layers on dummy requests, kernel by kernel."""
