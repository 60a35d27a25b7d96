"""The workloads in Keras on JAX, through `model.fit`."""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras
import measurement
import workloads
from keras import layers

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def build_layer(spec):
    """Build the layer for `spec`. Only the layers of MLPs and plain CNNs are supported."""
    return {
        "dense": lambda: layers.Dense(spec.size, use_bias=spec.bias),
        "conv": lambda: layers.Conv2D(spec.size, spec.kernel_size, padding="same", use_bias=spec.bias),
        "norm": lambda: layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
        "relu": layers.ReLU,
        "pool": layers.MaxPool2D,
        "dropout": lambda: layers.Dropout(spec.size),
        "flatten": layers.Flatten,
    }[spec.kind]()


class PositionEmbedding(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:])

    def call(self, x):
        return x + self.table


def build_model(workload):
    if isinstance(workload, workloads.SequentialWorkload):
        return keras.Sequential([keras.Input(workload.shape), *map(build_layer, workload.layer_specs)])
    inputs = keras.Input((workload.context_length,), dtype="int32")
    if workload.kind != "transformer":
        x = layers.Embedding(workload.vocabulary_size, workload.embedding_size)(inputs)
        for _ in range(workload.layer_count):
            x = getattr(layers, workload.kind.upper())(workload.width, return_sequences=True)(x)
        return keras.Model(inputs, layers.Dense(workload.vocabulary_size)(x))
    x = PositionEmbedding()(layers.Embedding(workload.vocabulary_size, workload.width)(inputs))
    for _ in range(workload.layer_count):
        normalized = layers.LayerNormalization(epsilon=1e-5)(x)
        x += layers.MultiHeadAttention(workload.head_count, workload.width // workload.head_count)(
            normalized, normalized, use_causal_mask=True
        )
        x += layers.Dense(workload.width)(
            layers.Dense(4 * workload.width, "gelu")(layers.LayerNormalization(epsilon=1e-5)(x))
        )
    return keras.Model(
        inputs, layers.Dense(workload.vocabulary_size)(layers.LayerNormalization(epsilon=1e-5)(x))
    )


def make_trainer(workload, x, y):
    model = build_model(workload)
    model.compile(keras.optimizers.Adam(workloads.LEARNING_RATE, epsilon=1e-8), LOSS)

    def train(steps):
        # Use complete epochs where possible, because each call of fit has a fixed overhead.
        epochs, rows = max(1, round(steps * workload.batch_size / len(x))), slice(steps * workload.batch_size)
        model.fit(x[rows], y[rows], batch_size=workload.batch_size, epochs=epochs, verbose=0)

    return train, lambda x, batch_size: model.predict(x, batch_size=batch_size, verbose=0)


def fit_digits(train, validation, epochs, learning_rate, seed):
    keras.utils.set_random_seed(seed)
    model = build_model(workloads.SWEEP_WORKLOAD)
    model.compile(keras.optimizers.Adam(learning_rate, epsilon=1e-8), LOSS, metrics=["accuracy"])
    options = {"validation_data": validation, "validation_batch_size": len(validation[0]), "verbose": 0}
    history = model.fit(*train, workloads.SWEEP_WORKLOAD.batch_size, epochs, **options).history
    return history["val_accuracy"][-1]


if __name__ == "__main__":
    measurement.main(sys.modules[__name__])
