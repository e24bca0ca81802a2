"""The user's API, spelled as onnxruntime spells it."""
