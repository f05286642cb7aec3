# The paper's ResNet-50 model for COCO.
base: base
data:
  root: data/coco
  copies: scored
  sizes: [800]
  max_size: 1333
model:
  backbone: {depth: 50, weights: timm/resnet50.a1_in1k}
  fpn: {global_context: true}
  semantic_head: {channels: [256, 128, 128], loss_weight: 0.2, roi_loss: true}
  panoptic_head: {loss_weight: 0.1}
train:
  steps: 90000
  decay_steps: [60000, 80000]
test:
  size: 800
  max_size: 1333
  stuff_area_limit: 4096
