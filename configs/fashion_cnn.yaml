# Fashion-MNIST. The path is that of Debian's dataset-fashion-mnist; override it with data.path=DIRECTORY.
data: {type: idx, path: /usr/share/datasets/fashion-mnist, validation: 0.05}
model: {type: cnn, channels: [32, 64], hidden: [256], norm: batch, dropout: 0.25, flip: true}
optimizer:
  type: adam
  learning_rate: {type: cosine, peak: 2e-3, warmup_steps: 200}
  weight_decay: 0.05
train: {epochs: 15, batch_size: 128}
