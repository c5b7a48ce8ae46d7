"""What the tests share: the judges, tiny models, and ways to run the commands."""
