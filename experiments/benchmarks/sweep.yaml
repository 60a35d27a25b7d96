# The sweep benchmark. run.py passes it the same npz file of digits as the peers.
data: {type: npz, path: digits.npz, validation: 0.2}
model: {type: mlp, hidden: [64, 64], dropout: 0.1}
train: {epochs: 30, batch_size: 32}
sweep:
  optimizer.learning_rate: [1e-2, 3e-3, 1e-3, 3e-4]
  seed: [0, 1, 2, 3]
