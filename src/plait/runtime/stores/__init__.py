"""The bytes of the host and disk tiers, and the threads that move them."""
