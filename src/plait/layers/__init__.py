"""Layers. Each declares its weights and cache arrays, and computes through `Kernels`."""
