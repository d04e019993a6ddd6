"""Everything compiled: the vector type, micro-kernels, passes and the thread policy."""
