"""Predefined models. Each ends in a `Dense` named `head` with `outputs` features."""

from collections.abc import Callable, Sequence
from typing import Literal

from tensortree.errors import TensortreeError, lookup_option
from tensortree.nn import basic
from tensortree.nn.attention import Transformer
from tensortree.nn.augmentation import RandomCrop, RandomFlip
from tensortree.nn.basic import Dense, Dropout, Flatten
from tensortree.nn.containers import Residual, Sequential
from tensortree.nn.embeddings import Embedding, PositionEmbedding
from tensortree.nn.layer import Layer
from tensortree.nn.normalization import BatchNorm, LayerNorm
from tensortree.nn.recurrent import GRU, LSTM, RNN, Bidirectional
from tensortree.nn.spatial import Conv, GlobalAvgPool, MaxPool
from tensortree.ops.elementwise import Activation
from tensortree.validation import Fraction, NonNegativeInt, PositiveInt, validate_arguments

Norm = Literal["batch", "layer"] | None
type Layers = dict[str, Layer]


@validate_arguments
def mlp(
    outputs: PositiveInt,
    hidden: Sequence[PositiveInt] = (128,),
    activation: Activation = "relu",
    dropout: Fraction = 0.0,
    norm: Norm = None,
) -> Sequential:
    """Return an MLP on flattened inputs: `hidden0`, ..., each followed by `norm`, activation and dropout."""
    layers: Layers = {"flatten": Flatten()}
    for index, width in enumerate(hidden):
        layers[f"hidden{index}"] = Dense(width, bias=norm != "batch")
        layers |= _build_norm(f"norm{index}", norm)
        layers |= {f"activation{index}": basic.Activation(activation), f"dropout{index}": Dropout(dropout)}
    return Sequential(**layers, head=Dense(outputs))


@validate_arguments
def cnn(
    outputs: PositiveInt,
    channels: Sequence[PositiveInt] = (32, 64),
    hidden: Sequence[PositiveInt] = (128,),
    kernel_size: PositiveInt = 3,
    convolutions: PositiveInt = 1,
    activation: Activation = "relu",
    dropout: Fraction = 0.0,
    norm: Norm = None,
    flip: bool = False,
    crop: NonNegativeInt = 0,
) -> Sequential:
    """Return a stage of `convolutions` and a max-pool for each of `channels`, then dropout and an MLP.

    In training, `flip` flips images at random and `crop` shifts them by up to that many pixels.
    """
    layers = _build_augmentations(flip, crop)
    for index, width in enumerate(channels):
        stage: Layers = {}
        for n in range(convolutions):
            stage |= {
                f"conv{n}": Conv(width, kernel_size, bias=norm != "batch"),
                **_build_norm(f"norm{n}", norm),
            }
            stage[f"activation{n}"] = basic.Activation(activation)
        layers[f"stage{index}"] = Sequential(**stage, pool=MaxPool(2))
    return Sequential(**layers, dropout=Dropout(dropout), **mlp(outputs, hidden, activation, dropout).layers)


@validate_arguments
def resnet(
    outputs: PositiveInt,
    channels: Sequence[PositiveInt] = (16, 32, 64),
    blocks: PositiveInt = 2,
    flip: bool = False,
    crop: NonNegativeInt = 0,
) -> Sequential:
    """Return a ResNet for small images (He et al., 2016), with `blocks` blocks for each of `channels`.

    Each stage after the first halves the resolution. `flip` and `crop` are as in `cnn`.
    """
    if not channels:
        raise TensortreeError("resnet: channels must not be empty")

    def build_conv_norm(width: int, size: int, strides: int = 1, activation: Activation = None) -> Layer:
        return Sequential(
            conv=Conv(width, size, strides=strides, bias=False), norm=BatchNorm(activation=activation)
        )

    layers = _build_augmentations(flip, crop) | {"stem": build_conv_norm(channels[0], 3, activation="relu")}
    for index, width in enumerate(channels):
        stage: Layers = {}
        for n in range(blocks):
            strides = 2 if index and not n else 1
            shortcut = build_conv_norm(width, 1, strides) if strides > 1 else None
            stage[f"block{n}"] = Residual(
                first=build_conv_norm(width, 3, strides, "relu"),
                second=build_conv_norm(width, 3),
                shortcut=shortcut,
            )
            stage[f"activation{n}"] = basic.Activation("relu")
        layers[f"stage{index}"] = Sequential(**stage)
    return Sequential(**layers, pool=GlobalAvgPool(), head=Dense(outputs))


def _define_recurrent_model(name: str, layer_type: Callable[..., Layer]) -> Callable[..., Sequential]:
    def build_model(
        outputs: PositiveInt,
        vocabulary: PositiveInt | None = None,
        embedding: PositiveInt = 64,
        features: PositiveInt = 256,
        layers: PositiveInt = 2,
        dropout: Fraction = 0.0,
        bidirectional: bool = False,
        per_step: bool = True,
    ) -> Sequential:
        """Return a stack `layer0`, `layer1`, ... on ids below `vocabulary` or, without one, on vectors.

        It has an output for every time step, or with `per_step=False` one for each sequence.
        """
        stack: Layers = {"embedding": Embedding(vocabulary, embedding)} if vocabulary else {}
        for index in range(layers):
            layer = layer_type(features, last=not per_step and index == layers - 1)
            stack[f"layer{index}"] = Bidirectional(layer) if bidirectional else layer
            stack[f"dropout{index}"] = Dropout(dropout)
        return Sequential(**stack, head=Dense(outputs))

    build_model.__name__ = build_model.__qualname__ = name
    return validate_arguments(build_model)


rnn, lstm, gru = (
    _define_recurrent_model("rnn", RNN),
    _define_recurrent_model("lstm", LSTM),
    _define_recurrent_model("gru", GRU),
)


@validate_arguments
def transformer(
    outputs: PositiveInt,
    vocabulary: PositiveInt | None = None,
    width: PositiveInt = 128,
    layers: PositiveInt = 4,
    heads: PositiveInt = 4,
    dropout: Fraction = 0.0,
    per_step: bool = True,
    causal: bool | None = None,
    remat: bool = False,
) -> Sequential:
    """Return a transformer with learned positions, on ids below `vocabulary` or, without one, on vectors.

    It has a causal output for every time step, or with `per_step=False` one for each sequence,
    from the mean over its steps. `causal` overrides the attention mask.
    """
    if width % heads:
        raise TensortreeError(f"transformer: heads ({heads}) must divide width ({width})")
    return Sequential(
        embedding=Embedding(vocabulary, width) if vocabulary else Dense(width),
        positions=PositionEmbedding(),
        blocks=Transformer(
            layers, heads, causal=per_step if causal is None else causal, dropout=dropout, remat=remat
        ),
        norm=LayerNorm(),
        **({} if per_step else {"pool": GlobalAvgPool()}),
        head=Dense(outputs),
    )


def _build_norm(name: str, layer_type: str | None) -> Layers:
    return (
        {name: lookup_option("norm", layer_type, {"batch": BatchNorm, "layer": LayerNorm})()}
        if layer_type
        else {}
    )


def _build_augmentations(flip: bool, crop: int) -> Layers:
    layers: Layers = {"flip": RandomFlip()} if flip else {}
    return layers | ({"crop": RandomCrop(crop)} if crop else {})
