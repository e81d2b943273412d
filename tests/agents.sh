# shellcheck shell=bash
# shellcheck disable=SC2154 # `tools` is tools.sh's
# The real agents, each in a virtual environment of its own. A test links one from there into a
# user's home, in the layout that its installer makes: see tests/blackbox/real_agents.py.

# prepare_agent NAME MODULES PACKAGE...
prepare_agent() {
  local name=$1 venv=$tools/agents/$1 modules=$2
  shift 2
  [[ $(cat "$venv/installed" 2>/dev/null) == "$* $modules" ]] && return
  say "Installing $name in $venv"
  local uv=("$tools/python/bin/uv" --quiet --system-certs --cache-dir "$tools/agents/cache")
  "${uv[@]}" venv --clear --python /usr/bin/python3 "$venv"
  "${uv[@]}" pip install --python "$venv" "$@"
  # A sandbox cannot save byte code there. Importing compiles only the small part that is used.
  [[ -z $modules ]] || env -i PATH=/usr/bin:/bin HOME="$venv/scratch" LITELLM_LOCAL_MODEL_COST_MAP=True \
    nice "$venv/bin/python" -c "import $modules" >/dev/null 2>"$venv/errors" || die "$(cat "$venv/errors")"
  rm -rf "$venv/scratch"
  echo "$* $modules" >"$venv/installed"
}

prepare_agents() (
  # Whoever installs them, another user runs them.
  umask 022
  mkdir -p "$tools/agents"
  exec 9>"$tools/agents/lock"
  flock 9
  prepare_agent claude '' claude-agent-sdk==0.2.205 --no-deps
  prepare_agent codex '' openai-codex-cli-bin==0.173.0
  prepare_agent aider 'aider.main, litellm, networkx, openai.resources' aider-chat==0.86.2
  # It cannot count its costs with LiteLLM 1.115, and stops. This is the version that aider pins.
  prepare_agent mini 'minisweagent.run.mini, litellm, openai.resources' mini-swe-agent==2.4.6 litellm==1.81.10
  prepare_agent gptme 'gptme.cli.main, gptme.chat, anthropic.resources, openai.resources' gptme==0.35.1
  rm -rf "$tools/agents/cache"
)

# They mostly wait for the network and the disk, so they are installed while cargo builds.
start_agents() {
  prepare_agents &
  agents_job=$!
}

await_agents() { wait "$agents_job" || die "The agents did not install"; }
