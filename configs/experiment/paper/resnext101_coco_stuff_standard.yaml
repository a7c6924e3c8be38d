# @package _global_
# The central table: standard BN.
defaults:
  - paper/_recipe
  - override /backbone: resnext101
  - override /data: coco_stuff
  - override /bn: standard
data:
  batch: 4 # unconfirmed: 16 over four GPUs
  crop: 480 # unconfirmed
train:
  epochs: 30 # unconfirmed
