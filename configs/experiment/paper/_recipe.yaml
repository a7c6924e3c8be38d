# @package _global_
# What all of the paper's runs share. Batches are per process, for the paper's four GPUs.
# "Unconfirmed" marks a setting that could not be checked against the paper's text.
defaults:
  - override /preset/base: null # data=custom would choose settings of its own
  - override /model: deeplab_mapillary
  - override /optim: sgd
model:
  output_stride: 8
bn:
  activation: leaky_relu
  activation_param: 0.01
data:
  scale: [0.7, 2.0] # unconfirmed
  augment:
    - {name: HorizontalFlip, p: 0.5} # unconfirmed
  max_class_share: 1.0
  image_scale: 1
optim: # all unconfirmed
  lr: 0.0025
  head_multiplier: 1
  momentum: 0.9
  weight_decay: 0.0001
  power: 0.9
  warmup_steps: 0
train:
  precision: fp32 # unconfirmed
baseline: none
