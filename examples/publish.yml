# Copy this to .github/workflows/. In another repository, write `uses: OWNER/hf2gguf@REF` in place of `uses: ./`.
name: Publish GGUF files
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 4 * * 1" # picks up new revisions of the sources; does nothing if all is current
  workflow_dispatch:
  pull_request: # never pull_request_target, which would hand the secrets to a fork's code
permissions:
  contents: read
jobs:
  plan:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./
        with:
          recipe: examples/recipe.toml
          dry-run: true
          token: ${{ secrets.HF_READ_TOKEN }} # only for a gated source; a fork's pull request gets no secret
          remote: true
  publish:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    concurrency: publish
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Install a llama.cpp that the files must behave in
        id: llama
        uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: llama
          create-args: llama.cpp=*=cpu*
          init-shell: none
      - id: release
        uses: ./
        with:
          recipe: examples/recipe.toml
          upload: true
          token: ${{ secrets.HF_TOKEN }}
          remote: true
          runtimes: |
            ${{ steps.llama.outputs.environment-path }}/bin
      - uses: actions/upload-artifact@v7
        with:
          name: manifest
          path: ${{ steps.release.outputs.manifest }}
