"""3x3 convolutions and their gradients by Winograd's method, which takes down to a quarter of the multiplications.

The result is cut into square patches. The image under a patch and each filter are transformed into a few points,
there is one matrix product for each point, and its sums are transformed back.
"""
