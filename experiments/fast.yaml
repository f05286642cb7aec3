# For video and small devices: `small` with narrow heads on a plain ResNet-18. `train.teacher` may teach it.
format_version: 2
base: small
data: {object_size: 20}
model:
  backbone: {name: resnet, token_stride: 16}
  fpn: {channels: 32, hidden_channels: null}
  mask_head: {channels: 16}
  semantic_head: {channels: [16]}
train:
  steps: 6000
