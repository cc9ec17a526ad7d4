"""The Python interface: text in, text out. Only `LLM` brings the engine into this process."""
