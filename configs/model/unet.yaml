# A U-Net decoder, which gives logits for every pixel
name: unet
