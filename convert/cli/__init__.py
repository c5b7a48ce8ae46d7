"""The commands that read checkpoints. Only this package prints or exits."""
