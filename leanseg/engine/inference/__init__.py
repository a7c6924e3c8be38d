"""From a trained model to masks, scores and ONNX."""
