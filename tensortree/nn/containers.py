"""Layers that contain other layers."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tensortree.backend import get_backend
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
    derive_child_key,
    sum_aux_losses,
)
from tensortree.nn.layer import Layer, Stateless, as_layer, merge_traits
from tensortree.nn.padding import PaddingAligner
from tensortree.nn.recurrent import RecurrentStack, group_recurrent_layers
from tensortree.nn.shapes import (
    make_example_output,
)
from tensortree.nn.spatial import MaxPool
from tensortree.ops.elementwise import relu
from tensortree.ops.random import derive_key
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree, describe_leaf
from tensortree.validation import PositiveInt, validate_arguments

type Visitor = Callable[[str, Layer, PyTree], PyTree]


class Sequential(Layer):
    """Applies layers in order. Keywords name their layers, and positional ones are named by index.

    Layers without parameters do not appear in the tree.
    """

    supports_packing = True

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        children = {str(index): layer for index, layer in enumerate(layers)} | named
        if len(children) < len(layers) + len(named):
            raise TensortreeError("Sequential: a keyword repeats the index of a positional layer; rename it")
        self.layers = {
            name: as_layer(f"{type(self).__name__}: {name}", layer) for name, layer in children.items()
        }
        self.traits = merge_traits(self.layers.values())

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        params, model_state = {}, {}

        def visit_child(name: str, layer: Layer, x: PyTree) -> PyTree:
            params[name], model_state[name] = layer.init(derive_child_key(key, name), x)
            return make_example_output(layer, params[name], model_state[name], key, x)

        self._visit_children(self.layers, visit_child, x)
        return _drop_empty_subtrees(params), _drop_empty_subtrees(model_state)

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        if unknown_names := [name for name in params if name not in self.layers]:
            raise TensortreeError(
                f"these parameters belong to another model: it has no layer {', '.join(unknown_names)}"
            )
        aligner = PaddingAligner(context, self.traits.needs_right_padding)
        y, new_state, aux_losses = self._apply_children(params, model_state, x, aligner)
        if (restored := aligner.restore_output(y)) is None:
            return self._apply_children(params, model_state, x, PaddingAligner(context, enabled=False))
        return restored, new_state, aux_losses

    def _apply_children(
        self, params: PyTree, model_state: PyTree, x: PyTree, aligner: PaddingAligner
    ) -> LayerOutput:
        new_state, aux_losses = {}, []

        def visit_child(name: str, layer: Layer, x: PyTree) -> PyTree:
            if not isinstance(self, _SkipConnection):  # whose branches must share one alignment
                x = aligner.align_input(x)
            if isinstance(layer, RecurrentStack):  # it spans several children
                return layer.apply_with_context(params, {}, x, aligner.context)[0]
            y, new_state[name], losses = layer.apply_with_context(
                params.get(name, {}), model_state.get(name, {}), x, aligner.context.for_child(name)
            )
            aux_losses.append(losses)
            return y

        fuses_layers = get_backend().fuses_recurrent_layers and aligner.context.segment_ids is None
        layers = group_recurrent_layers(self.layers) if fuses_layers else self.layers
        y = self._visit_children(layers, visit_child, aligner.align_input(x))
        return y, _drop_empty_subtrees(new_state), sum_aux_losses(aux_losses)

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        return {
            name: layer.init_carry(params.get(name, {}), batch_size, length)
            for name, layer in self.layers.items()
        }

    def step(self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        new_carry = {}

        def visit_child(name: str, layer: Layer, x: PyTree) -> PyTree:
            y, new_carry[name] = layer.step(params.get(name, {}), model_state.get(name, {}), x, carry[name])
            return y

        return self._visit_children(self.layers, visit_child, x), new_carry

    def _visit_children(self, layers: dict[str, Layer], visit_child: Visitor, x: PyTree) -> PyTree:
        """Pass `x` through the children, each applied by `visit_child(name, layer, x)`."""
        return _visit_in_order(layers, visit_child, x)


class _SkipConnection(Sequential):
    """Merges the output of the layers with their input, or with `shortcut` of it."""

    def __init__(self, /, *layers: Layer, shortcut: Layer | None = None, **named: Layer) -> None:
        super().__init__(*layers, **named, **({} if shortcut is None else {"shortcut": shortcut}))

    def _visit_children(self, layers: dict[str, Layer], visit_child: Visitor, x: PyTree) -> PyTree:
        body = {name: layer for name, layer in layers.items() if name != "shortcut"}
        y = _visit_in_order(body, visit_child, x)
        x = _visit_in_order(
            {name: layer for name, layer in layers.items() if name not in body}, visit_child, x
        )
        return self._merge_branches(x, y)

    def _merge_branches(self, x: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError


class Residual(_SkipConnection):
    """Adds x to the output of the layers. Where the shape changes, a `shortcut` layer transforms x first."""

    def _merge_branches(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if x.shape != y.shape:
            raise TensortreeError(
                f"Residual: cannot add shapes {x.shape} and {y.shape}; give it a shortcut layer"
            )
        return x + y


class ConcatSkip(_SkipConnection):
    """Concatenates x, or `shortcut` of x, and the output of the layers along the last axis, as in a U-Net."""

    def _merge_branches(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if x.shape[:-1] != y.shape[:-1]:
            raise TensortreeError(
                f"ConcatSkip: shapes {x.shape} and {y.shape} must be equal except in the last axis"
            )
        return jnp.concatenate([x, y], -1)


class Repeat(Layer):
    """`times` copies of `block`, each with separate weights, stacked along a new first axis of every leaf.

    The copies run as one scan, so compiling takes no longer with depth. A GPU unrolls a shallow stack.
    With `remat`, the backward pass computes each block's activations again instead of storing them.
    """

    supports_packing = True

    @validate_arguments
    def __init__(self, block: Layer, times: PositiveInt, *, remat: bool = False) -> None:
        self.block, self.times, self.remat = as_layer("Repeat: block", block), times, remat
        self.traits = self.block.traits._replace(drops_time=False)  # the block keeps its input's shape

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        def init_copy(index: jax.Array) -> tuple[PyTree, PyTree]:
            params, model_state = self.block.init(derive_key(key, index), x)
            y = make_example_output(self.block, params, model_state, key, x)
            if jax.tree.map(jnp.shape, x) != jax.tree.map(jnp.shape, y):
                shapes = [", ".join(map(describe_leaf, flatten(tree).values())) for tree in (x, y)]
                raise TensortreeError(
                    f"Repeat: the block must keep its input's shape, but turns {shapes[0]} into {shapes[1]}"
                )
            return params, model_state

        params, model_state = jax.jit(jax.vmap(init_copy))(jnp.arange(self.times))
        return params, model_state

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        def apply_block(x: PyTree, params: PyTree, model_state: PyTree, index: jax.Array) -> PyTree:
            key = None if context.key is None else derive_key(context.key, index)
            y, new_state, aux_losses = self.block.apply_with_context(
                params, model_state, x, dataclasses.replace(context, key=key)
            )
            return y, (new_state, aux_losses)

        y, (new_state, aux_losses) = self._scan_blocks(
            self._rematerialize_block(apply_block), x, params, model_state, jnp.arange(self.times)
        )
        return y, new_state, {name: losses.sum(0) for name, losses in aux_losses.items()}

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        return jax.vmap(
            lambda block_params: self.block.init_carry(block_params, batch_size, length), axis_size=self.times
        )(params)

    def step(self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        return self._scan_blocks(
            lambda x, block_params, state, carry: self.block.step(block_params, state, x, carry),
            x,
            params,
            model_state,
            carry,
        )

    def _rematerialize_block(self, block: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jax.checkpoint(block, prevent_cse=False) if self.remat else block

    def _scan_blocks(
        self, block: Callable[..., PyTree], x: PyTree, *stacked: PyTree
    ) -> tuple[PyTree, PyTree]:
        # The first block may promote the dtype, but a scan's carry must keep one dtype.
        y = jax.eval_shape(
            lambda x, stacked: block(x, *jax.tree.map(lambda leaf: leaf[0], stacked))[0], x, stacked
        )
        x = jax.tree.map(lambda leaf, output: jnp.asarray(leaf, output.dtype), x, y)
        activation_size = sum(leaf.size for leaf in jax.tree.leaves(x))
        activation_size = 0 if jax.export.is_symbolic_dim(activation_size) else activation_size
        unroll = not self.remat and get_backend().should_unroll_blocks(self.times, activation_size)
        return jax.lax.scan(
            lambda x, block_params: block(x, *block_params), x, stacked, length=self.times, unroll=unroll
        )


def _visit_in_order(layers: dict[str, Layer], visit_child: Visitor, x: PyTree) -> PyTree:
    for name, layer in _move_relu_after_pool(list(layers.items())):
        with prefix_errors(name):
            x = visit_child(name, layer, x)
    return x


def _move_relu_after_pool(steps: list[tuple[str, Layer]]) -> list[tuple[str, Layer]]:
    """Swap each relu with a following max-pool. The two commute, and the pooled array is smaller."""
    for index in reversed(range(len(steps) - 1)):
        (name, layer), next_step = steps[index : index + 2]
        if type(next_step[1]) is MaxPool and (linear_layer := layer.without_relu()):
            steps[index : index + 2] = [(name, linear_layer), (next_step[0], _PoolThenRelu(next_step[1]))]
    return steps


class _PoolThenRelu(Stateless):
    def __init__(self, pool: MaxPool) -> None:
        self.pool = pool

    def __call__(self, x: jax.Array) -> jax.Array:
        return relu(self.pool(x))


def _drop_empty_subtrees(children: dict[str, PyTree]) -> dict[str, PyTree]:
    return {name: tree for name, tree in children.items() if not isinstance(tree, dict) or tree}
