# Fashion-MNIST. The path is that of Debian's dataset-fashion-mnist; override it with data.path=DIRECTORY.
data: {type: idx, path: /usr/share/datasets/fashion-mnist, validation: 0.05}
model: {type: mlp, hidden: [256, 256], dropout: 0.1}
optimizer:
  type: adam
  learning_rate: {type: cosine, peak: 2e-3, warmup_steps: 100}
train: {epochs: 15, batch_size: 128}
