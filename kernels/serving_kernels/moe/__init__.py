"""The small kernels around a mixture-of-experts layer."""
