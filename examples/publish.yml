# Copy this to .github/workflows/. In another repository, write `uses: OWNER/hf2gguf@REF` in place of `uses: ./`.
name: Publish GGUF files
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 4 * * 1" # picks up new revisions of the sources; does nothing if all is current
  workflow_dispatch:
permissions:
  contents: read
concurrency: publish
jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          recipe: examples/recipe.toml
          token: ${{ secrets.HF_TOKEN }}
          remote: "true"
