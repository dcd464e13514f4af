# shellcheck shell=bash
# Sourced by the overload and soak tests, whose loads are ignored tests of the `gateway` test crate.

[ -x "${1:-}" ] || { echo "usage: $0 path/to/cmr-gateway" >&2; exit 2; }
GATEWAY_UNDER_TEST=$(realpath "$1")
export GATEWAY_UNDER_TEST
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
# shellcheck source=tests/system/checks.sh
source tests/system/checks.sh
need cargo timeout

# With the features of the stage `test`, whose build this reuses.
# shellcheck disable=SC2034 # For the script that sources this.
loads=$("${CARGO:-cargo}" test --no-run --quiet --features kubernetes --test gateway --message-format json-render-diagnostics |
    sed -n '/"kind":\["test"\]/s/.*"executable":"\([^"]*\)".*/\1/p')
