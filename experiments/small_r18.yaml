# A full UPSNet, sized for a few hundred images and a CPU.
format_version: 1
data:
  sizes: [320, 352, 384]
  max_size: 640
  workers: 0
model:
  backbone: {depth: 18, weights: timm/resnet18.a1_in1k}
  fpn: {channels: 64}
  rpn: {anchor_sizes: auto, train_proposals: auto, test_proposals: auto, ignore_border_anchors: false}
  box_head: {width: 256, sampled_rois: 128}
  mask_head: {channels: 64}
  semantic_head: {channels: [64, 64], loss_weight: 1, roi_loss: false}
  panoptic_head: {loss_weight: 0.5}
train:
  steps: 3000
  batch_size: 2
  optimizer: adamw
  lr: 1e-3
  bias_lr_factor: 1
  weight_decay: 0.05
  schedule: cosine
  warmup_steps: 50
  clip_norm: 10
  checkpoint_every: 500
test:
  size: 384
  max_size: 640
  max_instances: auto
  stuff_area_limit: 2048
