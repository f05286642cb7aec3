# The paper's ResNet-101 model with deformable convolutions, on three times the schedule.
base: r50_coco
data:
  sizes: [640, 672, 704, 736, 768, 800, 832]
model:
  backbone: {depth: 101, weights: timm/resnet101.a1_in1k, deformable_from: 3}
train:
  steps: 270000
  decay_steps: [210000, 250000]
