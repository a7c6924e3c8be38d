# DeepLabV3 as in mmsegmentation
name: deeplab_mmseg
