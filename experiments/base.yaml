# What the paper's recipes share. Keys left out have the defaults in docs/config.md.
format_version: 2
model:
  learn_unlabelled: false
train:
  batch_size: 16
  optimizer: sgd
  lr: 0.02
  schedule: step
  warmup_steps: 1500
test:
  smooth_outlines: false
  fixed_evaluation: true
