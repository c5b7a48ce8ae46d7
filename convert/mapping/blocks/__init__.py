"""What several families share: one file for each part of a model, and one for each lineage, such as Llama's.

A function named `set_...` writes keys. One named `add_...` maps tensors, with any keys that belong to them.
"""
