# Sourced by the other scripts, from the root of the repository.

# use_environment FOLDER [REQUIREMENTS LOCK]: activates FOLDER, first installing ckpt there if anything has changed.
# LOCK holds the versions of all that REQUIREMENTS and ckpt bring in.
use_environment() {
    local folder=$1 requirements=${2:-} lock=${3:-} wanted
    # Compiling all of torch and transformers takes minutes, so each module is compiled when it is first used.
    unset PYTHONDONTWRITEBYTECODE
    wanted="$PWD $(cat pyproject.toml "${@:2}" | cksum)"
    if [[ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]]; then
        echo "Installing into $folder ..." >&2
        "${PYTHON:-python3}" -m venv "$folder"
        local install=("$folder/bin/python" -m pip install --no-compile --quiet --disable-pip-version-check)
        if [[ -n "$requirements" ]]; then
            install+=(--constraint "$lock")
            # torch goes first: DeepSpeed's own set-up looks for it.
            "${install[@]}" "$(grep '^torch==' "$requirements")"
            "${install[@]}" --requirement "$requirements"
        fi
        "${install[@]}" --editable .
        "$folder/bin/python" -m compileall -q ckpt_cli
        echo "$wanted" >"$folder/installed"
    fi
    export PATH="$PWD/$folder/bin:$PATH"
}

use_test_environment() {
    use_environment .venv tests/requirements.txt tests/requirements.lock
}
