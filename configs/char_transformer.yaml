# A character-level language model. Set data.path=FILE, and generate text with: tensortree sample RUN
# The sizes favor speed. For a lower loss, increase width, layers, context and steps, and decrease peak.
data: {type: text, path: input.txt, context: 32, stride: 1}
model: {type: transformer, width: 64, layers: 2, heads: 4}
optimizer:
  type: adam
  learning_rate: {type: linear, peak: 1.2e-2, warmup_steps: 100}
  b2: 0.99
  weight_decay: 0.1
  clip_norm: 1.0
train: {steps: 1200, batch_size: 32, log_every: 400}
