# For your own data, a CPU and minutes. docs/recipes.md gives its scores and the reasons for its choices.
format_version: 2
data:
  sizes: auto
  max_size: auto
  scale: auto
  scale_jitter: 1.15
  crop: auto
  object_crops: auto
  crops_per_image: auto
  min_visible: 0.25
  flip: auto
  vertical_flip: auto
  quarter_turns: auto
  rotation: auto
  brightness: [0.25, 1.6]
  contrast: [0.7, 1.4]
  color: 0.2
  blur: 1
  noise: 0.15
  repeat_threshold: 0.8
  workers: auto
  cache_megabytes: 512
model:
  head_norm: group
  class_agnostic: true
  detection_losses: balanced
  backbone: {name: dinov2_hybrid, depth: 18, token_stride: auto, weights: auto, frozen_stages: 5}
  fpn: {channels: 64, hidden_channels: 192, upsampling: bilinear}
  rpn: {anchor_sizes: auto, train_proposals: auto, test_proposals: auto, ignore_border_anchors: false}
  box_head: {width: 128, layer_norm: true, sampled_rois: 128, foreground_share: 0.5}
  mask_head: {kind: dynamic, grid: auto, channels: 32, layers: 2, max_rois: 14}
  semantic_head: {channels: [32], loss_weight: 1, dice_weight: 1}
  panoptic_head: {loss_weight: 0.5}
train:
  steps: 3000
  batch_size: 2
  images_per_pass: auto
  sample_reuse: auto
  optimizer: muon
  lr: 8e-3
  momentum: 0.85
  backbone_lr_factor: 0.01  # for those who unfreeze it
  bias_lr_factor: 1
  weight_decay: 0.05
  schedule: poly
  warmup_steps: 30
  clip_norm: 10
  checkpoint_every: 500
test:
  size: auto
  max_size: auto
  scale: auto
  tile: auto
  score_threshold: 0.4
  nms_threshold: auto
  max_instances: auto
  stuff_area_limit: 2048
  precision: mixed
tune: {score_threshold: true, stuff_area_limit: true}
