# Any timm network that gives feature maps: add backbone.name=NAME
source: timm
name: resnet50
