format_version: 1
output: diverged
auto: []
data:
  root: scenes
  format: null
  train_split: null
  val_split: holdout
  holdout: 0.25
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
  scale_jitter: 1.0
  object_size: 24.0
  crop:
  - 48
  - 48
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
  color: 0.0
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
  head_norm: none
  class_agnostic: false
  detection_losses: paper
  backbone:
    name: resnet
    options: {}
    token_stride: 16
    depth: 50
    width: 2
    weights: resnet.safetensors
    norm: frozen
    frozen_stages: 5
    deformable_from: null
    stride_in_1x1: false
  fpn:
    channels: 8
    global_context: true
    hidden_channels: null
    upsampling: nearest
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
    sampled_anchors: 32
    train_proposals: 16
    test_proposals: 16
    nms_threshold: 0.7
  box_head:
    width: 8
    sampled_rois: 16
    foreground_share: 0.25
    layer_norm: false
    passes: 1
  mask_head:
    channels: 4
    layers: 1
    max_rois: null
  semantic_head:
    channels:
    - 4
    loss_weight: 0.2
    roi_loss: true
    dice_weight: 0.0
  panoptic_head:
    loss_weight: 0.1
    keep_fraction: 0.7
train:
  steps: 8
  minutes: null
  batch_size: 2
  images_per_pass: 1
  sample_reuse: 2
  seed: 0
  init_from: null
  optimizer: adamw
  lr: 1.0e+30
  backbone_lr_factor: 1.0
  backbone_layer_decay: 1.0
  backbone_delay: 0.0
  bias_lr_factor: 2.0
  momentum: 0.9
  weight_decay: 0.0001
  schedule: poly
  decay_steps:
  - 60000
  - 80000
  warmup_steps: 2
  clip_norm: null
  precision: float32
  tf32: true
  compile: false
  compress_gradients: false
  log_every: 4
  trackers: []
  checkpoint_every: 2000
  checkpoint_minutes: 10.0
  keep_checkpoints: 3
  validate_every: 4
  patience: null
  final_eval: false
  max_bad_steps: 1
  blowup_factor: 10.0
  max_rollbacks: 0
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
  score_threshold: false
  stuff_area_limit: false
  images: 48
  holdout: false
