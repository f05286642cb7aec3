# The smallest full UPSNet: a step takes a few hundredths of a second, and nothing is downloaded.
data: {sizes: [64], max_size: 96, workers: 0}
model:
  backbone: {depth: 18, width: 8, weights: null, norm: group, frozen_stages: 0}
  fpn: {channels: 16}
  rpn: {anchor_sizes: [12, 24, 48, 96, 192], sampled_anchors: 32, train_proposals: 32, test_proposals: 32}
  box_head: {width: 16, sampled_rois: 16}
  mask_head: {channels: 8, layers: 1}
  semantic_head: {channels: [8], loss_weight: 1}
train: {steps: 8, batch_size: 2, optimizer: adamw, lr: 2e-3, schedule: cosine, warmup_steps: 2, log_every: 1}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16}
