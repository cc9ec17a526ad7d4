"""Moves KV and state from a prefill worker's ranks to a decode worker's."""
