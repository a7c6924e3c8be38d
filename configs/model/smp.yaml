# A decoder of segmentation_models.pytorch, on the chosen backbone
name: smp
arch: Unet
