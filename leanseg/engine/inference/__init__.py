"""Predicts masks with a trained model, scores them, and exports the model to ONNX."""
