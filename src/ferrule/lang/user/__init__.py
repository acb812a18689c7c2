"""The part of the kernel language that users write, which `ferrule.lang` makes public.

It records a `Script`, which knows no device, and which `codegen/user.py` turns into a kernel that cannot go wrong.
"""
