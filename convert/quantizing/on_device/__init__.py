"""GPTQ's rounding in torch, for a device that cannot run our kernels. It writes the same types, with other bytes."""
