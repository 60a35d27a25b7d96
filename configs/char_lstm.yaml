# A character-level language model. Set data.path=FILE, and generate text with: tensortree sample RUN
data: {type: text, path: input.txt, context: 64, stride: 1}
model: {type: lstm, embedding: 64, features: 256, layers: 2}
optimizer:
  type: adam
  learning_rate: {type: cosine, peak: 5e-3, warmup_steps: 50}
  clip_norm: 1.0
train: {steps: 1000, batch_size: 32}
