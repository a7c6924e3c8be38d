name: resnet50c
