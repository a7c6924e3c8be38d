"""Networks that leanseg did not write: timm's, smp's and the user's own."""
