"""Text generation with a trained run."""

import unicodedata
from typing import Any

from tensortree import nn
from tensortree.data.text_files import encode_text
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.experiment.config.config import Config
from tensortree.experiment.config.document import Overrides, PathLike
from tensortree.experiment.config.weights import read_weights
from tensortree.experiment.runs.assembly import build_model
from tensortree.experiment.runs.trained_run import TrainedRun
from tensortree.nn.generation import get_carry_shapes
from tensortree.tree.leaves import PyTree


def sample(
    run: PathLike,
    prompt: str = "",
    length: int = 500,
    *,
    which: str | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
    **options: Any,
) -> str:
    """Return `prompt` followed by `length` generated characters. `options` are passed to `nn.generate`."""
    trained_run = TrainedRun(run, which, overrides, trust_code)
    config, directory = trained_run.config, trained_run.directory
    vocabulary = directory.read_preprocessing().get("vocabulary")
    if vocabulary is None:
        raise TensortreeError(f"{run} was not trained on text: it has no {directory.vocabulary_file.name}")
    weights = read_weights(trained_run.checkpoint)
    with config.use_environment():
        model = build_model(config)
        trained_run.require_same_behavior(None, model, (weights["params"], weights["model_state"]))
        return generate_text(
            config, model, weights["params"], weights["model_state"], vocabulary, prompt, length, **options
        )


def generate_text(
    config: Config,
    model: nn.Layer,
    params: PyTree,
    model_state: PyTree,
    vocabulary: str,
    prompt: str,
    length: int,
    **options: Any,
) -> str:
    """Encode `prompt` with `vocabulary`, generate `length` tokens, and return the combined text."""
    with prefix_errors("prompt"):
        prefix = unicodedata.normalize("NFC", prompt) or ("\n" if "\n" in vocabulary else vocabulary[0])
        prompt_ids = encode_text(prefix, vocabulary)
    context = config.data.arguments.get("context")
    if context and get_carry_shapes(model, params, context) == get_carry_shapes(model, params, context + 1):
        context = None  # A recurrent state has no length limit, unlike a KV cache or a position embedding.
    generated_ids = nn.generate(
        model, params, model_state, prompt_ids[None], length, context=context, **options
    )
    return prompt + "".join(vocabulary[token_id] for token_id in generated_ids[0])
