"""The step loop, and the messages that reach it from another process. Imports no torch."""
