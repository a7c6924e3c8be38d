# PASCAL VOC 2012: 21 classes, and 10,582 training images with the SBD labels.
defaults:
  - base_data
  - _self_

name: voc
root: datasets/voc
crop: 512
batch: 16
sbd: null # used if they are there
augment:
  - {name: HorizontalFlip, p: 0.5}
  - {name: ColorJitter, brightness: 0.25, contrast: 0.4, saturation: 0.4, hue: 0.05, p: 0.5}
