"""One module for each type that we can write, named after the type.

A block type has `encode(values, targets, weights, out) -> bool`, over flat arrays whose length 512 divides. It finds
scales for `values`, weighing each one's squared error if there are `weights`, and then rounds `targets` with those
scales. False means that a value is too large for the type. `LEVELS` says where its codes lie, from 0 to 1.

A float type has `encode(values, out) -> bool`.
"""
