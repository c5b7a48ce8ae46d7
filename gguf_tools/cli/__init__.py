"""Commands, and the parts that all commands share. Only this package prints or exits."""
