"""GPT-2 built from tensortree's layers, and the mapping from transformers' names to its paths."""

import json
import shutil
from pathlib import Path

import tensortree as tt
from tensortree import nn, ops

RENAME = {
    "transformer/*": "*",
    "wte/weight": "tokens/table",
    "wpe/weight": "positions/table",
    "ln_f/weight": "norm/scale",
    "ln_f/bias": "norm/bias",
    "h/*/ln_1/weight": "blocks/*/attention/norm/scale",
    "h/*/ln_1/bias": "blocks/*/attention/norm/bias",
    "h/*/ln_2/weight": "blocks/*/mlp/norm/scale",
    "h/*/ln_2/bias": "blocks/*/mlp/norm/bias",
    "h/*/attn/c_attn/*": "blocks/*/attention/heads/qkv/*",
    "h/*/attn/c_proj/*": "blocks/*/attention/heads/out/*",
    "h/*/mlp/c_fc/*": "blocks/*/mlp/up/*",
    "h/*/mlp/c_proj/*": "blocks/*/mlp/down/*",
    "*/weight": "*/kernel",  # GPT-2's kernels are already [in, out]
}


class GPT2(nn.Layer):
    """GPT-2 with tied weights: the token embedding is also the output projection."""

    def __init__(self, model_directory):
        config = json.loads(Path(model_directory, "config.json").read_text())
        width, eps, self.depth = config["n_embd"], config["layer_norm_epsilon"], config["n_layer"]
        block = nn.Sequential(
            attention=nn.Residual(norm=nn.LayerNorm(eps), heads=nn.Attention(config["n_head"], causal=True)),
            mlp=nn.Residual(
                norm=nn.LayerNorm(eps), up=nn.Dense(4 * width, "gelu_tanh"), down=nn.Dense(width)
            ),
        )
        # Not a Repeat: `per_path` selects entire leaves, and only the last block is trained.
        self.body = nn.Sequential(
            tokens=nn.Embedding(config["vocab_size"], width),
            positions=nn.PositionEmbedding(config["n_positions"]),
            blocks=nn.Sequential(*[block] * self.depth),
            norm=nn.LayerNorm(eps),
        )

    def init(self, key, x):
        return self.body.init(key, x)

    def apply(self, params, model_state, x, *, key, train, mask=None):
        hidden, model_state = self.body.apply(params, model_state, x, key=key, train=train, mask=mask)
        return ops.gemm(hidden, params["tokens"]["table"], transpose_b=True), model_state


def load_params(model_directory, like):
    # Older files store each block's causal mask as attn.bias. It is not a parameter.
    masks = [
        path for path in tt.tree.flatten(tt.load_weights(model_directory)) if path.endswith("/attn/bias")
    ]
    return tt.load_weights(model_directory, like=like, drop=masks, rename=RENAME)


def export_params(params, model_directory, source_directory):
    inverse_rename = {new: old for old, new in reversed(RENAME.items())}
    tt.export_weights(Path(model_directory, "model.safetensors"), params, rename=inverse_rename)
    shutil.copyfile(Path(source_directory, "config.json"), Path(model_directory, "config.json"))
