# Covers all resumable state: dropout, batch statistics, a schedule, weight averaging and early stopping.
data: {type: npz, path: blobs.npz, validation: 0.25}
model: {type: mlp, hidden: [64, 64], dropout: 0.2, norm: batch}
optimizer:
  type: adam
  learning_rate: {type: cosine, peak: 3e-3, warmup_steps: 20}
train: {epochs: 200, batch_size: 32, patience: 12, average: 0.9}
checkpoint: {every_steps: 7, keep: 2}
