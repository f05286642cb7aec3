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
  box_head: {width: 128, sampled_rois: 48}
  mask_head: {channels: 32, layers: 2}
  semantic_head: {channels: [32]}
train:
  minutes: 3
  batch_size: 4
  images_per_pass: 2
  lr: 2e-3
  steps: 1500
  warmup_steps: 30
  log_every: 50
test:
  size: 128
  max_size: 192
  stuff_area_limit: 64
