# @package _global_
# The central table: standard BN.
defaults:
  - paper/_recipe
  - override /backbone: resnext101
  - override /data: cityscapes
  - override /bn: standard
data:
  batch: 4 # unconfirmed: 16 over four GPUs
  crop: 512 # unconfirmed
train:
  epochs: 180 # unconfirmed
