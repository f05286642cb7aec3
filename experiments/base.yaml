# What the paper's recipes share. Keys left out have the defaults in docs/config.md.
format_version: 1
train:
  batch_size: 16
  optimizer: sgd
  lr: 0.02
  schedule: step
  warmup_steps: 1500
