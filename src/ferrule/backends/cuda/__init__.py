"""The CUDA back end: kernels compiled by NVRTC, cuBLASLt and cuDNN, replayed as one CUDA graph."""
