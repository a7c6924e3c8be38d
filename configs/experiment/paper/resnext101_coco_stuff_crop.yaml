# @package _global_
# The central table: in-place, with the saving spent on the crop.
defaults:
  - paper/_recipe
  - override /backbone: resnext101
  - override /data: coco_stuff
  - override /bn: inplace
data:
  batch: 4 # unconfirmed: 16 over four GPUs
  crop: 600 # unconfirmed
train:
  epochs: 30 # unconfirmed
