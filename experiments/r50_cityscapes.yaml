# The paper's ResNet-50 model for Cityscapes.
base: base
data:
  root: data/cityscapes
  copies: scored
  sizes: [800, 832, 864, 896, 928, 960, 992, 1024]
  max_size: 2048
model:
  backbone: {depth: 50, weights: timm/resnet50.a1_in1k}
  fpn: {global_context: false}
  semantic_head: {channels: [128, 128], loss_weight: 1, roi_loss: false}
  panoptic_head: {loss_weight: 0.5}
train:
  steps: 12000
  decay_steps: [9000]
test:
  size: 1024
  max_size: 2048
  stuff_area_limit: 2048
