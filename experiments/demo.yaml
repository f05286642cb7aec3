# A narrow UPSNet that learns generated scenes from scratch, with nothing to download. `make demo` runs it.
base: small_r18
data:
  root: runs/demo-scenes
  sizes: [128]
  max_size: 192
model:
  backbone: {width: 16, weights: null, norm: group, frozen_stages: 0}
  fpn: {channels: 32}
  rpn: {sampled_anchors: 128}
  box_head: {sampled_rois: 48}
  semantic_head: {channels: [32]}
train:
  minutes: 2.5
  batch_size: 4
  images_per_pass: 2
  lr: 4e-3
  backbone_lr_factor: 0.5
  steps: 1500
  warmup_steps: 30
  log_every: 50
test:
  size: 128
  max_size: 192
  score_threshold: 0.6
  stuff_area_limit: 64
