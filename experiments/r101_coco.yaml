# A plain ResNet-101 model for COCO, which r101_cityscapes starts from.
base: r50_coco
model:
  backbone: {depth: 101, weights: timm/resnet101.a1_in1k}
