"""What all back ends share in turning a fused group into the kernel language."""
