# shellcheck shell=bash
# Sourced by test scripts: a scratch folder, and counting of checks.

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
passed=0
failed=0

need() {
    local program
    for program in "$@"; do
        command -v "$program" >/dev/null || { echo "missing program: $program" >&2; exit 1; }
    done
}

# check DESCRIPTION COMMAND...: runs it in a subshell that stops at the first failure.
check() {
    local status
    # As the condition of `if` or `||`, the subshell would ignore `set -e`.
    set +e
    (set -ex; "${@:2}") >"$scratch/check.log" 2>&1
    status=$?
    set -e
    if [ "$status" = 0 ]; then
        passed=$((passed + 1))
        echo "ok    $1"
    else
        failed=$((failed + 1))
        echo "FAIL  $1"
        tail -n 40 "$scratch/check.log"
    fi
}

finish() {
    echo "$passed passed, $failed failed"
    [ "$failed" = 0 ] && [ "$passed" -gt 0 ]
}
