"""From a recipe to checked files on the Hub."""
