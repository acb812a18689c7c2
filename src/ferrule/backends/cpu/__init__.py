"""The CPU back end: kernels compiled by LLVM, and run by a pool of native threads."""
