# @package _global_
# What all of the paper's runs share. Batches are per process, for the paper's four GPUs.
# "Unconfirmed" marks a setting that could not be checked against the paper's text.
defaults:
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
  image_scale: 1 # stated, like dice and recalibrate, since data=custom would choose its own
loss:
  dice: 0
optim: # all unconfirmed
  lr: 0.0025
  head_multiplier: 1
  classifier_gain: 1
  beta2: 0.999
  momentum: 0.9
  weight_decay: 0.0001
  power: 0.9
  clip: 0
  warmup_steps: 0
train:
  recalibrate: 0
  precision: fp32 # unconfirmed
baseline: none
