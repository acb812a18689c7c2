"""The tensor IR: primitives, each with its whole meaning in one place, and autodiff over them."""
