"""One module for each type that we can write, named after the type. Adding a module adds the type.

Each ends in `ENCODER`, a record whose contract `codecs/encoder.py` states. In the kernels, `start` and `index`
count weights, `at` counts bytes of the output, and a gain is 1 / step: what turns a weight into its code.
"""
