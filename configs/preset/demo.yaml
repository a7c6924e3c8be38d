# @package _global_
# Offline, and minutes on a CPU: a small backbone from scratch, beside its twin.
backbone:
  name: resnet18
model:
  pretrained: false
train:
  steps: 200
  validate_every: 50
baseline: train
