"""The executable for training: its programs, its optimizer's state, and its place among ranks."""
