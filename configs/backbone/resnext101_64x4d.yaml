name: resnext101_64x4d
