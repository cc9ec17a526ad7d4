"""Several ranks under one scheduler: their processes, their messages and their collectives."""
