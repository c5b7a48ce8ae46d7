"""The files that a checkpoint gives, each as a draft: its keys and tensors before any type is asked for."""
