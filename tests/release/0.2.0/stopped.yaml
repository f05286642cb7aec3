output: stopped
data: {root: scenes, val_split: holdout, holdout: 0.25, sizes: [64], max_size: 96, crop: [48, 48], workers: 0}
model:
  backbone: {depth: 50, width: 2, weights: resnet.safetensors, frozen_stages: 5}
  fpn: {channels: 8}
  rpn: {anchor_sizes: auto, sampled_anchors: 32, train_proposals: 16, test_proposals: 16}
  box_head: {width: 8, sampled_rois: 16}
  mask_head: {channels: 4, layers: 1}
  semantic_head: {channels: [4]}
train: {steps: 8, batch_size: 2, sample_reuse: auto, optimizer: adamw, lr: 2e-3, schedule: poly, warmup_steps: 2,
        log_every: 4, validate_every: 4, final_eval: false}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16}
