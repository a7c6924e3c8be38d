# Generated scenes of the crop's size. They cost so little that they need no workers.
defaults:
  - base_data
  - _self_

name: demo
crop: 128
batch: 8
workers: 0
scale: [1.0, 1.0]
augment:
  - {name: HorizontalFlip, p: 0.5}
