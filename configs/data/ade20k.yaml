# Scene parsing: 150 classes, 20,210 training images.
defaults:
  - base_data
  - _self_

name: ade20k
root: datasets/ade20k
crop: 512
batch: 16
max_class_share: 0.75
augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: ColorJitter, brightness: 0.25, contrast: 0.4, saturation: 0.4, hue: 0.05, p: 0.5}
