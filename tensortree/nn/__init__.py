"""Layers and predefined models. A layer holds hyperparameters; its arrays are in the training state."""

from typing import NoReturn

from tensortree.errors import format_suggestion
from tensortree.nn.adapters import from_equinox, from_flax, from_function
from tensortree.nn.attention import Attention, CrossAttention, Transformer
from tensortree.nn.augmentation import RandomCrop, RandomFlip
from tensortree.nn.basic import Activation, Dense, Dropout, Flatten, Reshape
from tensortree.nn.containers import ConcatSkip, Repeat, Residual, Sequential
from tensortree.nn.context import ApplyContext
from tensortree.nn.embeddings import Embedding, PositionEmbedding, SinusoidalEmbedding
from tensortree.nn.generation import generate
from tensortree.nn.layer import Layer, Pointwise
from tensortree.nn.models import cnn, gru, lstm, mlp, resnet, rnn, transformer
from tensortree.nn.normalization import BatchNorm, GroupNorm, LayerNorm
from tensortree.nn.recurrent import GRU, LSTM, RNN, Bidirectional
from tensortree.nn.spatial import AvgPool, Conv, ConvTranspose, GlobalAvgPool, MaxPool, Upsample

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "ApplyContext",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Bidirectional",
    "ConcatSkip",
    "Conv",
    "ConvTranspose",
    "CrossAttention",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "Pointwise",
    "PositionEmbedding",
    "RandomCrop",
    "RandomFlip",
    "Repeat",
    "Reshape",
    "Residual",
    "Sequential",
    "SinusoidalEmbedding",
    "Transformer",
    "Upsample",
    "cnn",
    "from_equinox",
    "from_flax",
    "from_function",
    "generate",
    "gru",
    "lstm",
    "mlp",
    "resnet",
    "rnn",
    "transformer",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"{__name__} has no {name!r}. {format_suggestion(name, __all__)}")
