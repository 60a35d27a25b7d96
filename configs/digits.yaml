# Handwritten digits from scikit-learn: no download is required, and training takes a few seconds.
data: {type: digits, validation: 0.2}
model: {type: mlp, hidden: [256, 256], dropout: 0.2}
optimizer:
  type: adam
  learning_rate: {type: cosine, peak: 5e-3}
train: {epochs: 60, batch_size: 64}
