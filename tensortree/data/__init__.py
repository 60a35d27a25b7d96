"""Data sources, splits and batch order."""

from tensortree.data.batches import Batch
from tensortree.data.builtin_datasets import digits
from tensortree.data.dataset import Dataset
from tensortree.data.idx_files import idx
from tensortree.data.image_files import images
from tensortree.data.npz_files import npz
from tensortree.data.sequences import Buckets, pad
from tensortree.data.tables.source import table
from tensortree.data.text_files import text

__all__ = ["Batch", "Buckets", "Dataset", "digits", "idx", "images", "npz", "pad", "table", "text"]
