format_version: 1
output: finished
auto: []
data:
  root: scenes
  format: null
  train_split: null
  val_split: null
  holdout: 0.1
  train_labels: null
  train_images: null
  val_labels: null
  val_images: null
  label_values: null
  label_frame: null
  class_names: null
  rename: {}
  drop: []
  ignore: []
  stuff: null
  background: null
  crowds_as_objects: null
  skip_empty_images: null
  max_unreadable: 0.05
  sizes:
  - 64
  max_size: 96
  scale: null
  scale_jitter: 1.1
  object_size: 24.0
  crop: null
  max_crop: 320
  object_crops: 0.0
  min_visible: 0.0
  crops_per_image: 1
  flip: true
  vertical_flip: false
  quarter_turns: false
  rotation: 0.0
  brightness:
  - 1.0
  - 1.0
  contrast:
  - 1.0
  - 1.0
  color: 0.1
  blur: 0.0
  noise: 0.0
  repeat_threshold: 0.0
  workers: 0
  cache_megabytes: 0
model:
  pixel_format: rgb
  pixel_ranges: null
  learn_unlabelled: false
  inclusive_boxes: false
  head_norm: group
  class_agnostic: true
  detection_losses: balanced
  backbone:
    name: resnet
    options: {}
    token_stride: 16
    depth: 18
    width: 4
    weights: null
    norm: group
    frozen_stages: 0
    deformable_from: null
    stride_in_1x1: false
  fpn:
    channels: 16
    global_context: true
    hidden_channels: 16
    upsampling: bilinear
  rpn:
    anchor_sizes:
    - 12.0
    - 19.0
    - 31.0
    - 49.0
    - 79.0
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
    layer_norm: true
    passes: 2
  mask_head:
    channels: 8
    layers: 1
    max_rois: 4
  semantic_head:
    channels:
    - 8
    loss_weight: 1.0
    roi_loss: true
    dice_weight: 1.0
  panoptic_head:
    loss_weight: 0.1
    keep_fraction: 0.7
train:
  steps: 300
  minutes: null
  batch_size: 2
  images_per_pass: 2
  sample_reuse: 2
  seed: 0
  init_from: null
  optimizer: muon
  lr: 0.01
  backbone_lr_factor: 0.5
  backbone_layer_decay: 1.0
  backbone_delay: 0.0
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
  tf32: true
  compile: false
  compress_gradients: false
  log_every: 50
  trackers: []
  checkpoint_every: 2000
  checkpoint_minutes: 10.0
  keep_checkpoints: 1
  validate_every: auto
  patience: null
  final_eval: true
  max_bad_steps: 10
  blowup_factor: 10.0
  max_rollbacks: 3
  timeout: 600.0
test:
  size: 64
  max_size: 96
  scale: null
  trained_scale: 1.0
  tile: null
  tile_overlap: 0.25
  smooth_outlines: true
  score_threshold: 0.6
  class_thresholds: {}
  max_instances: 10
  nms_threshold: 0.5
  overlap_limit: 0.3
  stuff_area_limit: 16
  ap_score_threshold: 0.05
  extra_sizes: []
  flip: false
  precision: float32
  tf32: true
tune:
  score_threshold: true
  stuff_area_limit: true
  images: 48
  holdout: false
