format_version: 1
output: finished
auto: []
data:
  root: scenes
  train_split: null
  val_split: null
  holdout: 0.1
  train_labels: null
  train_images: null
  val_labels: null
  val_images: null
  stuff: null
  background: null
  crowds_as_objects: null
  max_unreadable: 0.05
  sizes:
  - 64
  max_size: 96
  crop: null
  flip: true
  repeat_threshold: 0.0
  workers: 0
model:
  pixel_format: rgb
  inclusive_boxes: false
  head_norm: group
  backbone:
    depth: 50
    width: 4
    weights: null
    norm: group
    frozen_stages: 0
    deformable_from: null
    stride_in_1x1: false
  fpn:
    channels: 16
    global_context: true
  rpn:
    anchor_sizes:
    - 16.0
    - 24.0
    - 48.0
    - 96.0
    - 192.0
    anchor_ratios:
    - 0.5
    - 1.0
    - 2.0
    round_anchors: false
    ignore_border_anchors: true
    sampled_anchors: 64
    train_proposals: 48
    test_proposals: 48
    nms_threshold: 0.7
  box_head:
    width: 16
    sampled_rois: 24
    foreground_share: 0.5
  mask_head:
    channels: 8
    layers: 1
    max_rois: 4
  semantic_head:
    channels:
    - 8
    loss_weight: 1.0
    roi_loss: true
  panoptic_head:
    loss_weight: 0.1
    keep_fraction: 0.7
train:
  steps: 300
  minutes: null
  batch_size: 2
  images_per_pass: 2
  seed: 0
  init_from: null
  optimizer: muon
  lr: 0.01
  backbone_lr_factor: 0.5
  bias_lr_factor: 2.0
  momentum: 0.9
  weight_decay: 0.0001
  schedule: cosine
  decay_steps:
  - 60000
  - 80000
  warmup_steps: 10
  clip_norm: 10.0
  precision: float32
  compress_gradients: false
  log_every: 50
  checkpoint_every: 2000
  checkpoint_minutes: 10.0
  keep_checkpoints: 1
  validate_every: 10000
  final_eval: true
  max_bad_steps: 10
  blowup_factor: 10.0
  max_rollbacks: 3
  timeout: 600.0
test:
  size: 64
  max_size: 96
  score_threshold: 0.6
  max_instances: 10
  nms_threshold: 0.5
  overlap_limit: 0.3
  stuff_area_limit: 16
  ap_score_threshold: 0.05
  extra_sizes: []
  flip: false
