import finetune
import numpy as np
import pytest
import torch
import transformers
from helpers import get_leaf_bytes

import tensortree as tt


@pytest.mark.slow
def test_finetune_updates_only_last_block_and_matches_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "in")
    ids = np.arange(1000) % 7
    results = finetune.finetune_last_block(
        tmp_path / "in", ids, tmp_path / "out", 20, context=8, learning_rate=0.01
    )
    assert results["held-out loss, after"] < results["held-out loss, before"] / 2
    assert max(results["logit error, loaded"], results["logit error, exported"]) < 1e-4
    before, after = (get_leaf_bytes(tt.load_weights(tmp_path / name)) for name in ("in", "out"))
    assert before.keys() == after.keys()
    assert all((before[path] != after[path]) == path.startswith("transformer/h/1/") for path in before)
