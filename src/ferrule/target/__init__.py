"""What a back end is, and the programs that it makes and runs."""
