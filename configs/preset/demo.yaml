# @package _global_
# Offline, and minutes on a CPU: a small backbone from scratch, beside its twin.
backbone:
  name: resnet18
model:
  pretrained: false
train:
  steps: 80
  validate_every: 40
baseline: train
data:
  batch: 16 # with fewer pixels, copies of the weights would hide what the layer saves
