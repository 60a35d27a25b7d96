# The whole-process benchmark: the same model, data and optimizer as the peers' scripts.
data: {type: idx, path: /usr/share/datasets/fashion-mnist, validation: 0}
model: {type: mlp, hidden: [256, 256]}
optimizer: {type: adam, learning_rate: 1e-3}
train: {epochs: 5, batch_size: 128}
