"""Data types, symbolic sizes, errors and settings: what every other folder builds on."""
