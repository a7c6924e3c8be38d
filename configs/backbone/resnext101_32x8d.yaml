name: resnext101_32x8d
