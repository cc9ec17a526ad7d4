"""The OpenAI-compatible HTTP server. The model runs in another process."""
