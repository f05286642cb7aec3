# r50_coco with AdamW, at the rate and weight decay that MMDetection uses for timm's ImageNet weights.
base: r50_coco
train:
  optimizer: adamw
  lr: 2e-4
  bias_lr_factor: 1
  weight_decay: 0.05
