format_version: 1
output: stopped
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
  - 56
  - 64
  max_size: 96
  crop: null
  flip: true
  repeat_threshold: 0.0
  workers: 0
model:
  pixel_format: rgb
  inclusive_boxes: false
  head_norm: none
  backbone:
    depth: 50
    width: 2
    weights: resnet.safetensors
    norm: frozen
    frozen_stages: 2
    deformable_from: 5
    stride_in_1x1: false
  fpn:
    channels: 8
    global_context: true
  rpn:
    anchor_sizes:
    - 16.0
    - 26.0
    - 41.0
    - 66.0
    - 105.0
    anchor_ratios:
    - 0.5
    - 1.0
    - 2.0
    round_anchors: false
    ignore_border_anchors: true
    sampled_anchors: 32
    train_proposals: 16
    test_proposals: 16
    nms_threshold: 0.7
  box_head:
    width: 8
    sampled_rois: 16
    foreground_share: 0.25
  mask_head:
    channels: 4
    layers: 1
    max_rois: null
  semantic_head:
    channels:
    - 4
    loss_weight: 0.2
    roi_loss: true
  panoptic_head:
    loss_weight: 0.1
    keep_fraction: 0.7
train:
  steps: 8
  minutes: null
  batch_size: 2
  images_per_pass: 1
  seed: 0
  init_from: null
  optimizer: sgd
  lr: 0.002
  backbone_lr_factor: 1.0
  bias_lr_factor: 2.0
  momentum: 0.9
  weight_decay: 0.0001
  schedule: step
  decay_steps:
  - 7
  warmup_steps: 2
  clip_norm: null
  precision: float32
  compress_gradients: false
  log_every: 4
  checkpoint_every: 2000
  checkpoint_minutes: 10.0
  keep_checkpoints: 3
  validate_every: 10000
  final_eval: false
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
