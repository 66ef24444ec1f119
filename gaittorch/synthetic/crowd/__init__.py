"""A batched renderer of parametric subjects: `subjects` samples, `body` poses, `rendering` draws.

Lengths are fractions of the body height, and angles are in radians. Tensors have the shape
`(sequences, body sides, frames, coordinates)`. The sides are left and right, and the coordinates
forward, left and up. A dimension along which a value is constant has size 1.

The shipped weights are reproduced from a seed, so the order of the random draws and of the
floating-point operations must not change.
"""
