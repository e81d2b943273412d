# shellcheck shell=bash
# Installs what a machine lacks, and says what that is. Sourced by deploy/demo and the tests.

say() { printf '==> %s\n' "$*" >&2; }
die() { say "$*"; exit 1; }

missing=()

# need PACKAGE CHECK...: notes PACKAGE for install_missing unless CHECK succeeds.
need() {
  local package=$1
  shift
  "$@" >/dev/null 2>&1 || missing+=("$package")
}

install_missing() {
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null ||
    die "Install your system's equivalents of these Debian packages, then run this again: ${missing[*]}"
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "As root, run: apt-get install ${missing[*]}"
    as_root=(sudo "${as_root[@]}")
  fi
  say "Installing with apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
  missing=()
}

has_postgres() {
  command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' || compgen -G '/usr/pgsql-*/bin/initdb'
}

has_static_libc() { [[ -f $(cc -print-file-name=libc.a) ]]; }

has_rust() {
  local have
  have=$(rustc --version 2>/dev/null | cut -d' ' -f2) && [[ -n $have ]] && printf '%s\n' "$1" "$have" | sort -VC
}

ensure_rust() {
  local wanted
  wanted=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  has_rust "$wanted" && return
  if ! command -v rustup >/dev/null && apt-cache show rustup >/dev/null 2>&1; then
    missing+=(rustup)
    install_missing
  fi
  command -v rustup >/dev/null || die "Redoubt needs Rust $wanted or later. Install rustup, then run this again."
  say "Installing the stable Rust toolchain with rustup"
  rustup toolchain install stable
  export RUSTUP_TOOLCHAIN=stable
}

# What building and running Redoubt takes, with whatever `need` has noted so far.
prepare_machine() {
  [[ $(uname -s) == Linux ]] || die "Redoubt's sandbox needs Linux."
  need bubblewrap command -v bwrap
  need postgresql has_postgres
  need util-linux command -v unshare
  need build-essential has_static_libc
  need ca-certificates test -d /etc/ssl/certs
  install_missing
  ensure_rust
}
