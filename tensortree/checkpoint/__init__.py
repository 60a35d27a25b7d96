"""Saving and loading of trees, as checkpoints and as other libraries' weight files."""

from tensortree.checkpoint.reading import load
from tensortree.checkpoint.weights import export_weights, load_weights
from tensortree.checkpoint.writing import save

__all__ = ["export_weights", "load", "load_weights", "save"]
