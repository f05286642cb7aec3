# A full UPSNet, sized for a few hundred images and a CPU.
format_version: 2
data:
  sizes: auto
  crop: [320, 320]
  flip: auto
  repeat_threshold: 0.8
  workers: auto
model:
  head_norm: group
  backbone: {depth: 18, weights: timm/resnet18.a1_in1k, frozen_stages: 5}
  fpn: {channels: 64}
  rpn: {anchor_sizes: auto, train_proposals: auto, test_proposals: auto, ignore_border_anchors: false}
  box_head: {width: 128, sampled_rois: 128, foreground_share: 0.5}
  mask_head: {channels: 32, layers: 2, max_rois: 10}
  semantic_head: {channels: [64, 32], loss_weight: 1}
  panoptic_head: {loss_weight: 0.5}
train:
  steps: 3000
  batch_size: 2
  images_per_pass: auto
  optimizer: muon
  lr: 6e-3
  backbone_lr_factor: 0.05  # for those who unfreeze it
  bias_lr_factor: 1
  weight_decay: 0.05
  schedule: poly
  warmup_steps: 30
  clip_norm: 10
  checkpoint_every: 500
test:
  size: auto
  score_threshold: 0.45
  max_instances: auto
  stuff_area_limit: 2048
