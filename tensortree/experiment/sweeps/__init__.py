"""Hyperparameter sweeps: trial generation, shared compilation and concurrent training."""
