# @package _global_
# Ten small steps: does everything run?
data:
  crop: 64
  batch: 2
train:
  steps: 10
baseline: none
