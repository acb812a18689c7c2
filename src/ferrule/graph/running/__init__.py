"""What all executables have in common, and the one for inference."""
