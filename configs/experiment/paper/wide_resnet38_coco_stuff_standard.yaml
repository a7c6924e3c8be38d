# @package _global_
# The central table: standard BN.
defaults:
  - paper/_recipe
  - override /backbone: wide_resnet38
  - override /data: coco_stuff
  - override /bn: standard
data:
  batch: 5 # unconfirmed: 20 over four GPUs
  crop: 496 # unconfirmed
train:
  epochs: 30 # unconfirmed
