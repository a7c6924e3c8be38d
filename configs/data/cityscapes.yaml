# Street scenes: 19 classes, 2,975 training images of 2048×1024.
defaults:
  - base_data
  - _self_

name: cityscapes
root: datasets/cityscapes
crop: [512, 1024]
batch: 8
max_class_share: 0.75
coarse: false
augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: ColorJitter, brightness: 0.25, contrast: 0.4, saturation: 0.4, hue: 0.05, p: 0.5}
