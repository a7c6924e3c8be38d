"""What `import leanseg` offers: the commands as functions, and a trained model."""
