"""Small tools that every other package uses: errors, limits, sizes and patterns."""
