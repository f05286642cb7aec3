# For your own data, one GPU and about an hour. Untuned: its values are reasoned, and it has never run on a GPU.
base: small
data:
  max_crop: 640
  scale_jitter: 1.4
  workers: 8
  cache_megabytes: 0
model:
  backbone: {options: {size: base}, token_stride: 16, frozen_stages: 0}
  fpn: {channels: 256, hidden_channels: null}
  box_head: {width: 1024, sampled_rois: 256}
  mask_head: {channels: 96, layers: 4, max_rois: 32}
  semantic_head: {channels: [128, 128]}
train:
  steps: 10000
  batch_size: 8
  images_per_pass: 4
  sample_reuse: 1
  precision: auto
  lr: 2e-3
  backbone_lr_factor: 0.025  # 5e-5 for the last block
  backbone_layer_decay: 0.8
  backbone_delay: 0.03
  warmup_steps: 200
  checkpoint_every: 2000
test: {precision: float32}
tune: {holdout: true, images: 400}
