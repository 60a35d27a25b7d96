# An optimizer for each parameter group. A leaf uses the first pattern that matches its path.
data: {type: digits}
model: {type: mlp, hidden: [256, 128]}
optimizer:
  type: per_path
  clip_norm: 1.0
  rules:
    "hidden0/*": frozen
    "*/bias": {type: momentum, learning_rate: 0.05}
    "*": {type: "optax:lion", learning_rate: 1e-3, weight_decay: 0.1}
train: {epochs: 30, batch_size: 64}
