"""The kernel language: a kernel is traced from Python, then printed by a back end's emitter.

A kernel is a grid of independent tasks over vectors. On a CPU a task is a call and lanes are SIMD
lanes; on a GPU a task is a warp and lanes are its threads.
"""
