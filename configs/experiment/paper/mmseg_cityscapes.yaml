# @package _global_
# A modern reference: mmsegmentation's DeepLabV3 ResNet-50 recipe, for four GPUs.
# Scale, flip, colour jitter and the 75% limit on a class come with data=cityscapes.
defaults:
  - override /preset/base: null # data=custom would choose settings of its own
  - override /model: deeplab_mmseg
  - override /backbone: resnet50c
  - override /data: cityscapes
  - override /bn: inplace_sync
  - override /optim: sgd
model:
  output_stride: 8
  aux: true
  head_channels: 512
  dropout: 0.1
data:
  batch: 2
  crop: [512, 1024]
  image_scale: 1
loss:
  aux_weight: 0.4
optim:
  lr: 0.01
  head_multiplier: 1
  weight_decay: 0.0005
  power: 0.9
  warmup_steps: 0
train:
  steps: 40000
  validate_every: 4000
  precision: fp32
