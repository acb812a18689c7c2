"""The large workloads on a GPU, beside `torch.compile` under a CUDA graph."""
