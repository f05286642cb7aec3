# For video and small devices: `small` with a narrow pyramid and mask head on a plain ResNet-18.
format_version: 2
base: small
data: {object_size: 20}
model:
  backbone: {name: resnet, token_stride: 16}
  fpn: {channels: 32}
  mask_head: {channels: 16}
train:
  steps: 6000
