"""From plans to files: cut the tensors into jobs, write their results, and report."""
