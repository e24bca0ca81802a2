"""The kernels. Each is a `Step`: it describes one native call, and emits its own code."""
