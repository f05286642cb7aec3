# The paper's ResNet-101 model for Cityscapes, fine-tuned from a ResNet-101 model trained on COCO.
base: r50_cityscapes
model:
  backbone: {depth: 101, weights: null}
train:
  init_from: runs/r101_coco/model.safetensors
  steps: 3000
  decay_steps: [2000]
  warmup_steps: 0
