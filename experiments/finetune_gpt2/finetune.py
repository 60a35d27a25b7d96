"""Fine-tune distilgpt2's last block on a text file, and verify import and export against transformers."""

import argparse
from pathlib import Path

import gpt2
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import tensortree as tt
from tensortree import optim

TOLERANCE = 1e-3


def compute_logit_error(trainer, state, model_directory, ids):
    """Return the maximum absolute difference from transformers' logits with `model_directory`'s weights."""
    peer, loading_info = transformers.GPT2LMHeadModel.from_pretrained(
        model_directory, output_loading_info=True
    )
    with torch.no_grad():
        max_error = np.abs(peer.eval()(torch.tensor(ids)).logits.numpy() - trainer.predict(state, ids)).max()
    if loading_info["missing_keys"] or not max_error < TOLERANCE:
        raise SystemExit(
            f"{model_directory}: the logits differ by {max_error}; missing: {loading_info['missing_keys']}"
        )
    return float(max_error)


def finetune_last_block(
    model_directory, ids, output_directory, steps, context=64, batch_size=8, learning_rate=3e-4
):
    windows = ids[: len(ids) // (context + 1) * (context + 1)].reshape(-1, context + 1)
    held_out_count = min(len(windows) // 10, 128)
    train, get_held_out_splits = (
        (split[:, :-1], split[:, 1:]) for split in (windows[:-held_out_count], windows[-held_out_count:])
    )

    model = gpt2.GPT2(model_directory)
    block_optimizer = optim.adam(optim.cosine(learning_rate, steps, steps // 10))
    optimizer = optim.per_path({f"blocks/{model.depth - 1}/*": block_optimizer, "*": optim.frozen()})
    trainer = tt.Trainer(model, "cross_entropy", optim.clip(optimizer, norm=1.0))
    state = trainer.init(train[0][:1])
    state = state.replace(params=gpt2.load_params(model_directory, like=state.params))

    results = {
        "logit error, loaded": compute_logit_error(
            trainer, state, model_directory, get_held_out_splits[0][:2]
        )
    }
    results["held-out loss, before"] = trainer.evaluate(state, get_held_out_splits, batch_size=batch_size)[
        "loss"
    ]
    state, _ = trainer.fit(state, train, batch_size=batch_size, steps=steps)
    results["held-out loss, after"] = trainer.evaluate(state, get_held_out_splits, batch_size=batch_size)[
        "loss"
    ]
    gpt2.export_params(state.params, output_directory, model_directory)
    return results | {
        "logit error, exported": compute_logit_error(
            trainer, state, output_directory, get_held_out_splits[0][:2]
        )
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--out", type=Path, default=Path("runs/distilgpt2"))
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    tt.configure()
    model_directory = snapshot_download(
        "distilbert/distilgpt2",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
        ignore_patterns="*/*",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    ids = np.array(tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"])
    for name, value in finetune_last_block(model_directory, ids, options.out, options.steps).items():
        print(f"{name}: {value:.4g}")
    tokenizer.save_pretrained(options.out)
