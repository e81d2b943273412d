# shellcheck shell=bash
# shellcheck disable=SC2154 # `target` and `tools` are tools.sh's
# Stand-ins for the official images, from Debian's packages, so that the tests need no registry.

has_docker() { docker info >/dev/null 2>&1; }

# Compose v2, as a plugin in a Docker configuration of the tests' own.
prepare_compose() {
  export DOCKER_CONFIG=$tools/docker
  docker compose version >/dev/null 2>&1 && return
  command -v micromamba >/dev/null || return 0
  say "Installing Docker Compose in $tools/compose"
  micromamba create --quiet --yes --prefix "$tools/compose" --override-channels --channel conda-forge 'docker-compose=2'
  mkdir -p "$DOCKER_CONFIG/cli-plugins"
  ln -sf "$(find "$tools/compose" -type f -name docker-compose | head -n 1)" "$DOCKER_CONFIG/cli-plugins/"
}

# debian:bookworm-slim, with what the other stand-ins and the test agents need besides.
prepare_base_image() {
  local packages=postgresql,python3,curl,ca-certificates,git,procps,bubblewrap,systemd,man-db,apparmor
  [[ $(docker inspect --format '{{index .Config.Labels "packages"}}' redoubt-test/base 2>/dev/null) == "$packages" ]] && return
  need mmdebstrap command -v mmdebstrap
  install_missing
  say "Making the image redoubt-test/base from Debian's packages"
  local release
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # This machine's own release and apt settings, so that a program built here runs in it.
  # shellcheck disable=SC2016 # the hooks are expanded by mmdebstrap
  mmdebstrap --quiet --variant=apt --include="$packages" --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --essential-hook='mkdir -p "$1/etc/postgresql-common"; echo "create_main_cluster = false" >"$1/etc/postgresql-common/createcluster.conf"' \
    "$release" - </dev/null |
    docker import --change "LABEL packages=$packages" --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - redoubt-test/base >/dev/null
}

# It mostly waits for the network and the disk, so it is made while cargo builds.
start_base_image() {
  has_docker || return 0
  prepare_base_image &
  base_image_job=$!
}

# image NAME CONTEXT, with its Dockerfile on standard input.
image() { DOCKER_BUILDKIT=0 docker build --quiet --tag "redoubt-test/$1" --file - "$2" >/dev/null 2>"$2/errors" || die "$(cat "$2/errors")"; }

# Claude Code alone, as a team would put it in an image of their own.
prepare_agent_image() {
  local context=$tools/agent-image made
  made="$(docker inspect --format '{{.Id}}' redoubt-test/base) $(cat "$tools/agents/claude/installed")"
  [[ $(docker inspect --format '{{index .Config.Labels "made"}}' redoubt-test/claude 2>/dev/null) == "$made" ]] && return
  rm -rf "$context"
  mkdir -p "$context"
  ln "$tools"/agents/claude/lib/*/site-packages/claude_agent_sdk/_bundled/claude "$context/"
  image claude "$context" <<END
FROM redoubt-test/base
COPY claude /usr/local/bin/
LABEL made="$made"
END
  rm -r "$context"
}

# After start_base_image, await_agents, and the build.
prepare_images() {
  has_docker || return 0
  prepare_compose
  wait "$base_image_job"
  prepare_agent_image
  local context=$tools/image
  rm -rf "$context"
  mkdir -p "$context"
  # Its initdb is slow, as a first start with large init scripts is.
  image postgres "$context" <<'END'
FROM redoubt-test/base
RUN ln -s /usr/lib/postgresql/*/bin/postgres /usr/lib/postgresql/*/bin/pg_isready /usr/local/bin/ \
 && printf '#!/bin/sh\nsleep 3\nexec %s "$@"\n' /usr/lib/postgresql/*/bin/initdb >/usr/local/bin/initdb \
 && chmod 755 /usr/local/bin/initdb \
 && install -d -o postgres -g postgres /var/lib/postgresql/data
END
  # In place of Rust's image: its `cargo` hands over the program that the tests have built.
  strip -o "$context/redoubt" "$target/debug/redoubt"
  image rust "$context" <<'END'
FROM redoubt-test/base
COPY redoubt /built/redoubt
RUN printf '#!/bin/sh\ntest -f Cargo.lock && install -D /built/redoubt target/release/redoubt\n' >/usr/local/bin/cargo \
 && chmod 755 /usr/local/bin/cargo
END
}
