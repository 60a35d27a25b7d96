"""Train nanoGPT's CPU configuration: 4 layers, 4 heads, width 128, context 64, 2,000 steps, batch 12."""

import json
import math
import sys
from pathlib import Path

import torch
import with_torch
import workloads
from torch import nn

STEPS, WARMUP_STEPS, PEAK_LEARNING_RATE, FINAL_LEARNING_RATE = 2000, 100, 1e-3, 1e-4

torch.set_flush_denormal(True)
torch.manual_seed(0)
text = Path(sys.argv[1]).read_text(encoding="utf-8")
vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
ids = torch.tensor([vocabulary[character] for character in text])
train_ids, validation_ids = ids[: len(ids) * 9 // 10], ids[len(ids) * 9 // 10 :]
workload = workloads.LanguageWorkload(
    12, "transformer", width=128, layer_count=4, vocabulary_size=len(vocabulary)
)

model = with_torch.build_model(workload)
model.head[1].weight = model.embedding.weight
matrices, vectors = (
    [parameter for parameter in model.parameters() if (parameter.ndim > 1) == is_matrix]
    for is_matrix in (True, False)
)
for name, parameter in model.named_parameters():
    is_residual_projection = name.endswith(("out.weight", "mlp.3.weight"))
    if parameter.ndim > 1:
        nn.init.normal_(
            parameter, std=0.02 / math.sqrt(2 * workload.layer_count if is_residual_projection else 1)
        )
    elif name.endswith("bias"):
        nn.init.zeros_(parameter)
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

for step in range(STEPS):
    decayed_rate = (
        FINAL_LEARNING_RATE
        + (PEAK_LEARNING_RATE - FINAL_LEARNING_RATE)
        * (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (STEPS - WARMUP_STEPS)))
        / 2
    )
    for group in optimizer.param_groups:
        group["lr"] = PEAK_LEARNING_RATE * (step + 1) / WARMUP_STEPS if step < WARMUP_STEPS else decayed_rate
    windows = train_ids[
        torch.randint(len(train_ids) - workload.context_length, (workload.batch_size, 1))
        + torch.arange(workload.context_length + 1)
    ]
    optimizer.zero_grad()
    with_torch.compute_loss(model, windows[:, :-1], windows[:, 1:]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

with torch.inference_mode():
    batches = validation_ids.unfold(0, workload.context_length + 1, workload.context_length).split(64)
    total_loss = sum(
        len(windows) * with_torch.compute_loss(model, windows[:, :-1], windows[:, 1:]).item()
        for windows in batches
    )
print(json.dumps({"score": total_loss / sum(map(len, batches))}))
