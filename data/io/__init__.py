"""Reading images, masks and text, and the files of the cache."""
