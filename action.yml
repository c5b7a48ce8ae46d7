name: gguf-publish
description: Build, check and upload the GGUF files of a recipe
inputs:
  recipe:
    description: The recipe's path
    default: recipe.toml
  out:
    description: The folder to build in
    default: dist
  token:
    description: A Hugging Face token with write access. With none, the files are built and checked but not uploaded.
    default: ""
  verify:
    description: Whether to run each file in llama.cpp. The first run compiles it, which takes some minutes. Without it, the recipe needs verify = "none".
    default: "true"
  remote:
    description: Whether to stream the source's weights, so that the disk holds only the output
    default: "false"
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.12"
        update-environment: false
    - id: key
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        echo "code=$(git hash-object pyproject.toml gguf_tools/codecs/*/*.py | git hash-object --stdin)" >> "$GITHUB_OUTPUT"
    - name: Cache the compiled kernels and llama.cpp
      uses: actions/cache@v6
      with:
        path: ${{ runner.temp }}/hf2gguf-cache
        key: hf2gguf-${{ runner.os }}-${{ runner.arch }}-${{ inputs.verify }}-${{ steps.key.outputs.code }}
        restore-keys: hf2gguf-${{ runner.os }}-${{ runner.arch }}-${{ inputs.verify }}-
    - name: Install
      id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        VERIFY: ${{ inputs.verify }}
        PIP_CACHE_DIR: ${{ runner.temp }}/hf2gguf-cache/pip
        # The cached build must run on whichever CPU the next runner has.
        CMAKE_ARGS: -DGGML_NATIVE=OFF
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/hf2gguf"
        scripts="$RUNNER_TEMP/hf2gguf/bin"
        if [ ! -d "$scripts" ]; then scripts="$RUNNER_TEMP/hf2gguf/Scripts"; fi # on Windows
        echo "scripts=$scripts" >> "$GITHUB_OUTPUT"
        if [ "$VERIFY" = true ]; then
          "$scripts/pip" install --quiet torch --index-url https://download.pytorch.org/whl/cpu
          "$scripts/pip" install --quiet "${GITHUB_ACTION_PATH}[verify]"
        else
          "$scripts/pip" install --quiet "$GITHUB_ACTION_PATH"
        fi
    - name: Publish
      shell: bash
      env:
        SCRIPTS: ${{ steps.install.outputs.scripts }}
        HF_TOKEN: ${{ inputs.token }}
        RECIPE: ${{ inputs.recipe }}
        OUT: ${{ inputs.out }}
        REMOTE: ${{ inputs.remote }}
        NUMBA_CACHE_DIR: ${{ runner.temp }}/hf2gguf-cache/kernels
      run: |
        flags=(--out "$OUT" --summary "$GITHUB_STEP_SUMMARY")
        if [ -z "$HF_TOKEN" ]; then flags+=(--no-upload); fi
        if [ "$REMOTE" = true ]; then flags+=(--remote); fi
        "$SCRIPTS/gguf-publish" "${flags[@]}" -- "$RECIPE"
