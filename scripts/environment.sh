# Sourced by the other scripts, from the root of the repository.

# use_environment FOLDER [REQUIREMENTS]: activates FOLDER, first installing ckpt there if anything has changed.
use_environment() {
    local folder=$1 requirements=${2:-} wanted
    # Compiling all of torch and transformers takes minutes, so each module is compiled when it is first used.
    unset PYTHONDONTWRITEBYTECODE
    wanted="$PWD $(cat pyproject.toml ${requirements:+"$requirements"} | cksum)"
    if [[ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]]; then
        echo "Installing into $folder ..." >&2
        "${PYTHON:-python3}" -m venv "$folder"
        local install=("$folder/bin/python" -m pip install --no-compile --quiet --disable-pip-version-check)
        if [[ -n "$requirements" ]]; then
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
