"""The standard operators on quantized tensors."""
