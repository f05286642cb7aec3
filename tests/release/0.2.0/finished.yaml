format_version: 1
output: finished
data: {root: scenes, sizes: [64], max_size: 96, scale_jitter: 1.1, quarter_turns: auto, color: 0.1, workers: 0}
model:
  head_norm: group
  class_agnostic: true
  detection_losses: balanced
  backbone: {depth: 18, width: 4, weights: null, norm: group, frozen_stages: 0}
  fpn: {channels: 16, hidden_channels: 16, upsampling: bilinear}
  rpn: {anchor_sizes: auto, sampled_anchors: 64, train_proposals: 48, test_proposals: 48}
  box_head: {width: 16, layer_norm: true, passes: 2, sampled_rois: 24, foreground_share: 0.5}
  mask_head: {channels: 8, layers: 1, max_rois: 4}
  semantic_head: {channels: [8], loss_weight: 1, dice_weight: 1}
train: {steps: 300, batch_size: 2, images_per_pass: 2, sample_reuse: 2, optimizer: muon, lr: 1e-2,
        backbone_lr_factor: 0.5, schedule: cosine, warmup_steps: 10, clip_norm: 10, log_every: 50, keep_checkpoints: 1}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16, smooth_outlines: auto}
tune: {score_threshold: true, stuff_area_limit: true}
