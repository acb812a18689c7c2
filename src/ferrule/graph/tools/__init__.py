"""What is done with a graph or its parameters as a whole: copying, editing, blending and describing."""
