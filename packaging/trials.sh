# shellcheck shell=bash
# What an installed kaon must be able to do.

fail() {
    echo "error: $*" >&2
    exit 1
}

# Runs a command with no privileges, no configuration and no kaon on its PATH but the system's.
unprivileged() {
    local drop=()
    [[ $EUID != 0 ]] || drop=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    timeout 120 "${drop[@]}" env -i -C / PATH=/usr/bin:/bin HOME=/nonexistent "$@"
}

# Its arguments are a command that runs kaon, with any flags of `run`.
says_hello() {
    local counted
    counted=$("$@" --count 1000 -- echo hello world | uniq -c)
    [[ $counted =~ ^\ *1000\ hello\ world$ ]] || fail "$* printed this, and not 1000 greetings: $counted"
}

try_commands() {
    local needed others
    needed=$(objdump -p "$1" | awk '$1 == "NEEDED" { print $2 }')
    others=$(grep -Ev '^(lib(c|m|dl|rt|pthread|util)\.so|ld-linux)' <<<"$needed" || true)
    [[ ! $others ]] || fail "$1 needs more than glibc: $others"
    says_hello unprivileged "$1" run
}

try_calls() {
    local sum
    sum=$(unprivileged "$1" -c '
import kaon
with kaon.Executor() as pool:
    print(sum(pool.map(lambda x: x * x, range(1000))))')
    [[ $sum == 332833500 ]] || fail "the calls summed to $sum"
}
