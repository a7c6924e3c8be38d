name: wide_resnet50_2
