# A model as a list of layers. A dense layer without features has one output per class.
data: {type: idx, path: /usr/share/datasets/fashion-mnist, validation: 0.05}
model:
  type: sequential
  layers:
    - {type: conv, features: 32, kernel_size: 3, strides: 2, activation: relu}
    - type: repeat
      times: 2
      block:
        type: residual
        layers:
          - {type: conv, features: 32, kernel_size: 3, groups: 32}
          - {type: batch_norm, activation: relu}
          - {type: conv, features: 32, kernel_size: 1}
    - {type: max_pool, window: 2}
    - flatten
    - dense
train: {epochs: 3, batch_size: 128}
