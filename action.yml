name: gguf-publish
description: Build, check and upload the GGUF files of a recipe
inputs:
  recipe:
    description: The recipe's path
    default: recipe.toml
  out:
    description: The folder to build in
    default: dist
  upload:
    description: Whether to upload, for which the job fails without a token. With false, the files are only built and checked.
    default: "true"
  dry-run:
    description: Whether only to show what is current and what would be built. That needs no right to upload.
    default: "false"
  token:
    description: A Hugging Face token. It needs write access to upload, and else only to read a gated or private source.
    default: ""
  verify:
    description: Whether to install the `verify` extra, whose first install compiles llama.cpp. With auto, the recipe decides.
    default: auto
  remote:
    description: Whether to stream the source's weights, so that the disk holds only the output
    default: "false"
  device:
    description: >-
      Where the source model runs: auto, cpu, cuda[:N], mps or xpu. A GPU gets pip's own torch, so for another build,
      such as ROCm's, set PIP_EXTRA_INDEX_URL.
    default: auto
  runtimes:
    description: Folders that hold llama-server or ollama, one a line, in which the files must behave. By default, those on PATH.
    default: ""
outputs:
  repository:
    description: The repository of each model that is now current on the Hub, one a line. Empty with no upload, and in a dry run.
    value: ${{ steps.publish.outputs.repository }}
  manifest:
    description: The path of the manifest of each model that passed, one a line. Empty in a dry run.
    value: ${{ steps.publish.outputs.manifest }}
  report:
    description: What `gguf-publish --json` prints, with each model's outcome and commit. Empty if no model was begun.
    value: ${{ steps.publish.outputs.report }}
runs:
  using: composite
  # An input reaches a script only as a variable, and the token only the two steps that read the Hub.
  steps:
    - name: Check the inputs
      shell: bash
      env:
        UPLOAD: ${{ inputs.upload }}
        DRY_RUN: ${{ inputs.dry-run }}
        REMOTE: ${{ inputs.remote }}
        VERIFY: ${{ inputs.verify }}
        HAS_TOKEN: ${{ inputs.token != '' }}
      run: |
        shopt -s nocasematch
        fail() { echo "::error::$*"; exit 1; }
        is_boolean() { [[ $1 == true || $1 == false ]]; }
        is_boolean "$UPLOAD" || fail "Set the input upload to true or false."
        is_boolean "$DRY_RUN" || fail "Set the input dry-run to true or false."
        is_boolean "$REMOTE" || fail "Set the input remote to true or false."
        is_boolean "$VERIFY" || [[ $VERIFY == auto ]] || fail "Set the input verify to auto, true or false."
        if [[ $UPLOAD == true && $DRY_RUN == false && $HAS_TOKEN == false ]]; then
          fail "Uploading needs the input token, which is empty. Give it a secret that holds a Hugging Face token" \
            "with write access. A secret is empty if its name is misspelt, and in a pull request from a fork." \
            "To go without uploading, set upload: false or dry-run: true."
        fi
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.12"
        update-environment: false
    # Python's -P keeps the modules in the workflow's own repository from shadowing any others.
    - name: Install
      id: venv
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -P -m venv --clear "$RUNNER_TEMP/hf2gguf"
        scripts="$RUNNER_TEMP/hf2gguf/bin"
        if [ ! -d "$scripts" ]; then scripts="$RUNNER_TEMP/hf2gguf/Scripts"; fi # on Windows
        echo "scripts=$scripts" >> "$GITHUB_OUTPUT"
        "$scripts/pip" install --quiet --no-cache-dir "$GITHUB_ACTION_PATH"
    - name: Find what the recipe needs
      id: needs
      shell: bash
      env:
        SCRIPTS: ${{ steps.venv.outputs.scripts }}
        INPUTS: ${{ toJSON(inputs) }}
        HF_TOKEN: ${{ inputs.token }}
      run: exec "$SCRIPTS/python" -P -m hf2gguf.cli.action needs 2>&1
    - name: Cache llama.cpp
      if: steps.needs.outputs.extra == 'verify'
      uses: actions/cache@v6
      with:
        path: ${{ runner.temp }}/hf2gguf-pip
        key: hf2gguf-pip-${{ steps.needs.outputs.wheel-key }}
    - name: Install what the recipe needs
      if: steps.needs.outputs.extra != ''
      shell: bash
      env:
        SCRIPTS: ${{ steps.venv.outputs.scripts }}
        EXTRA: ${{ steps.needs.outputs.extra }}
        TORCH: ${{ steps.needs.outputs.torch }}
        PIP_CACHE_DIR: ${{ runner.temp }}/hf2gguf-pip
        # The cached build must run on whichever CPU the next runner has.
        CMAKE_ARGS: -DGGML_NATIVE=OFF
      run: |
        torch=(torch)
        if [ "$TORCH" = cpu ]; then torch+=(--index-url https://download.pytorch.org/whl/cpu); fi
        "$SCRIPTS/pip" install --quiet --no-cache-dir "${torch[@]}"
        "$SCRIPTS/pip" install --quiet "${GITHUB_ACTION_PATH}[$EXTRA]"
    # A kernel's file is named for its sources, its compiler and the CPU, so any earlier run's are safe to add to.
    - name: Cache the compiled kernels
      if: inputs.dry-run == 'false'
      uses: actions/cache@v6
      with:
        path: ${{ runner.temp }}/hf2gguf-kernels
        key: hf2gguf-kernels-${{ runner.os }}-${{ runner.arch }}-${{ github.run_id }}
        restore-keys: hf2gguf-kernels-${{ runner.os }}-${{ runner.arch }}-
    - name: Publish
      id: publish
      shell: bash
      env:
        SCRIPTS: ${{ steps.venv.outputs.scripts }}
        INPUTS: ${{ toJSON(inputs) }}
        HF_TOKEN: ${{ inputs.token }}
        NUMBA_CACHE_DIR: ${{ runner.temp }}/hf2gguf-kernels
      run: exec "$SCRIPTS/python" -P -m hf2gguf.cli.action publish 2>&1
