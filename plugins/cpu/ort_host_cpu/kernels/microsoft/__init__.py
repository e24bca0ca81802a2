"""The operators of the `com.microsoft` domain, which onnxruntime's optimizer and quantizers put in models."""
