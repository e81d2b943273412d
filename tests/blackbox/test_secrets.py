"""Credentials that an agent uses and never holds."""

import base64
import secrets
import subprocess

from harness import PATIENCE, VENV, processes, python, wait_for
from sites import CorporateProxy, Site, bare_repository, new_key, spellings
from test_inspection import grant, websocket_site
from test_token import issue

SECRET = 'secret = "key"\nsecret_env = "KEY"\n'
BEARER = '-H "Authorization: Bearer $KEY"'


def assert_kept_nowhere(user, key, *texts):
    """Not in the workspace, the records, the services' logs, or any file of Postgres's."""
    user.sql("CHECKPOINT")
    patterns = [word for it in spellings(key) for word in ("-e", it)]
    found = subprocess.run(
        ["grep", "-rlF", "-D", "skip", *patterns, user.home, user.work], capture_output=True
    )
    assert found.stdout == b""
    for text in (
        *texts,
        user("--json", "audit", "log").stdout,
        user("--json", "secret", "list").stdout,
    ):
        assert not any(it in text for it in spellings(key))


def test_e4_git_clones_and_pushes_over_https_with_a_secret_that_it_never_sees(
    trusting, site, folder
):
    repository, site.repositories, site.password = bare_repository(folder), str(folder), new_key()
    trusting.set_secret("key", site.password)
    url = site.url("git/repository.git").replace("//", "//git:$KEY@")
    script = f"""
        set -e
        export GIT_TRACE_CURL=$PWD/trace GIT_TRACE_REDACT=0
        git clone -q "{url}" && cd repository
        head -c 3000000 /dev/urandom >second && git add . && git commit -qm Second && git push -q
        cat /proc/*/environ 2>/dev/null || true
    """
    ran = trusting.run(script, profile=site.grant() + SECRET)
    assert (
        subprocess.check_output(["git", "-C", repository, "log", "--format=%s"], text=True)
        == "Second\nFirst\n"
    )
    assert "authorization: basic" in (trusting.work / "trace").read_text(errors="replace").lower()
    assert_kept_nowhere(trusting, site.password, ran.stdout, ran.stderr)
    push = trusting.log(kind="egress")[-1]
    assert (push["detail"]["secret"], push["content"]["path"]) == (
        "key",
        "/git/repository.git/git-receive-pack",
    )
    # What the agent did hold is of no use by itself.
    held = next(it[4:] for it in ran.stdout.split("\0") if it.startswith("KEY="))
    again = trusting.run(
        f'git clone "{url}" again',
        "--env",
        "KEY",
        env={"KEY": held},
        profile=site.grant(),
        code=128,
    )
    assert "Authentication failed" in again.stderr


def test_p6_a_secret_goes_only_where_its_grant_says_and_is_scrubbed_from_replies(trusting, site):
    trusting.set_secret("key", key := new_key())
    profile = (
        f'{site.grant()}{SECRET}paths = ["/echo", "/gzipped"]\n'
        f"{site.grant()}{site.grant('other.test')}capture = true"
    )
    script = f"""
        echo $KEY
        curl -si --http1.1 --compressed -r 0-5 {BEARER} {site.url("echo")}
        curl -si {BEARER} {site.url("echo")}
        curl -s --compressed {BEARER} {site.url("gzipped")}
        curl -s {BEARER} {site.url("hello")} {site.url("hello", "other.test")}
        curl -s -d $KEY -H 'Authorization: x' {site.url("echo?")}$KEY
    """
    ran = trusting.run(script, profile=profile)
    placeholder = ran.stdout.split()[0]
    assert site.seen("authorization") == [f"Bearer {key}"] * 3 + [f"Bearer {placeholder}"] * 2 + [
        "x"
    ]
    assert (site.paths()[-1], site.bodies[-1][1].decode()) == (f"/echo?{placeholder}", placeholder)
    assert (site.seen("accept-encoding")[0], site.seen("range")[0]) == ("identity", None)
    assert ran.stdout.count("*" * len(key)) >= 8 and "it compressed its reply" in ran.stdout
    assert key.replace("/", "\\/") not in ran.stdout
    assert_kept_nowhere(trusting, key, ran.stdout, ran.stderr)
    # The site does give a key away, to an agent that has it.
    told = trusting.run(
        f"curl -s {BEARER} {site.url('echo')}",
        "--env",
        "KEY",
        env={"KEY": key},
        profile=site.grant(),
    )
    assert all(it in told.stdout for it in spellings(key))


def test_a_secret_is_scrubbed_from_a_websocket_even_across_its_frames(trusting, authority):
    trusting.set_secret("key", key := new_key())

    def tell(connection):
        shown = connection.request.headers["Authorization"]
        connection.send(iter([shown[:15], shown[15:]]))
        connection.send(f"ends like a key: {key[:5]}")
        connection.recv(PATIENCE)

    with websocket_site(authority, tell) as port:
        source = python(f"""
            from websockets.sync.client import connect
            with connect("wss://origin.test:{port}/") as socket:
                print(socket.recv(), socket.recv(), sep="\\n")
                socket.send("done")
        """)[1:]
        ran = trusting.run(
            [VENV / "bin/python", *source], "--read", VENV, profile=grant(port, 'secret = "key"')
        )
    assert ran.stdout.splitlines() == ["Bearer " + "*" * len(key), f"ends like a key: {key[:5]}"]


def test_the_model_sdks_take_placeholders_and_a_callers_secrets_last_one_run(trusting, site):
    keys = {"OPENAI_API_KEY": new_key(), "ANTHROPIC_API_KEY": new_key()}
    source = python(f"""
        import anthropic, openai, os
        ask = dict(model="m", max_tokens=9, messages=[{{"role": "user", "content": "hi"}}])
        client = openai.OpenAI(base_url="{site.url("v1")}")
        print(client.chat.completions.create(**ask).choices[0].message.content)
        print(anthropic.Anthropic(base_url="{site.url("")}").messages.create(**ask).content[0].text)
        print(os.environ["OPENAI_API_KEY"], os.environ["ANTHROPIC_API_KEY"])
        try:
            openai.OpenAI(base_url="{site.url("v2")}").chat.completions.create(**ask)
        except openai.PermissionDeniedError as error:
            print(error.response.headers["x-should-retry"])
    """)[1:]
    flags = [word for name in keys for word in ("--secret", f"{name}@origin.test")]
    ran = trusting.run(
        [VENV / "bin/python", *source],
        "--read",
        VENV,
        *flags,
        env=keys,
        profile=site.grant() + 'paths = ["/v1/*"]',
    )
    first, second, openai, anthropic, retry = ran.stdout.split()
    assert (first, second, openai[:3], anthropic[:7], retry) == (
        "hi",
        "hi",
        "sk-",
        "sk-ant-",
        "false",
    )
    assert site.seen("authorization")[0] == f"Bearer {keys['OPENAI_API_KEY']}"
    assert keys["ANTHROPIC_API_KEY"] in str(site.requests[1]) and len(site.requests) == 2
    # C3: the final denial was not tried again.
    assert len(trusting.log(kind="egress", decision="deny")) == 1
    wait_for(
        lambda: (
            not [row for row in trusting.rows("secret", "list") if trusting.scope in row["scope"]]
        )
    )
    for key in keys.values():
        assert_kept_nowhere(trusting, key, ran.stdout, ran.stderr)


def test_a_secret_that_is_changed_or_removed_is_so_for_a_running_agent(trusting, site):
    trusting.set_secret("key", first := new_key())
    script = f"echo ready; while read -r _; do curl -s {BEARER} {site.url('hello')}; done"
    agent = trusting.attach(script, profile=site.grant() + SECRET)

    def ask():
        print(file=agent.stdin, flush=True)
        return agent.stdout.readline()

    ask()
    trusting.set_secret("key", second := new_key())
    ask()
    assert not processes(first) and site.seen("authorization") == [
        f"Bearer {first}",
        f"Bearer {second}",
    ]
    trusting.set_secret("key", second, host="other.test")
    assert "it is not bound to origin.test" in ask()
    # Nor can someone with only the database bind it elsewhere.
    trusting.sql(
        f"UPDATE release.secrets SET hosts = '{{origin.test}}' WHERE scope = '{trusting.scope}'"
    )
    assert "has been altered" in ask()
    trusting("secret", "remove", "key", "--scope", trusting.scope)
    assert "no secret is called key" in ask() and len(site.requests) == 2
    assert [row["detail"]["change"] for row in trusting.log(kind="secret")] == ["set"] * 3 + [
        "remove"
    ]


def test_a_profile_cannot_send_a_secret_beyond_its_hosts_or_its_scope(trusting, site):
    def refusal(profile, **options):
        return trusting.run("touch ran", profile=profile, code=125, **options).stderr

    assert "redoubt secret set key --host" in refusal(site.grant() + SECRET)
    trusting.set_secret("key", new_key(), host=f"origin.test:{site.port}")
    assert "is bound to origin.test" in refusal(site.grant("other.test") + SECRET)
    assert "is bound to origin.test" in refusal(site.grant("*.test") + SECRET)
    assert "is bound to origin.test" in refusal(grant(site.port + 1, SECRET))
    assert "no secret is called key" in refusal(site.grant() + SECRET, scope=trusting.scope + "x")
    assert not (trusting.work / "ran").exists()
    trusting.run("true", profile=site.grant() + SECRET, scope=trusting.scope + "/below")
    narrow = {"REDOUBT_KEY": trusting.new_key(secrets.token_hex(4), ["owner"], [trusting.scope])}
    denied = trusting(
        "secret", "set", "key", "--host", "a.test", input=new_key(), env=narrow, code=1
    )
    assert "does not have the owner role over /" in denied.stderr
    for value in ("", "short", "two\nlines of a key"):
        assert (
            "nothing is stored"
            in trusting("secret", "set", "key", "--host", "a.test", input=value, code=1).stderr
        )


def test_a_secret_leaves_the_machine_without_tls_only_if_it_was_set_to(unstarted):
    with CorporateProxy() as proxy, Site() as plain:
        unstarted.configure(f'upstream_proxy = "http://127.0.0.1:{proxy.port}"')
        unstarted.configure("upstream_proxy_resolves = true")
        profile = f'[[egress]]\nhost = "far.invalid"\nports = [{plain.port}]\n{SECRET}'
        script = f"curl -s -u me:$KEY {plain.url('hello', 'far.invalid')}"
        unstarted.set_secret("key", key := new_key(), host="far.invalid")
        assert (
            "only over TLS" in unstarted.run(script, profile=profile).stdout and proxy.heads == []
        )
        unstarted.set_secret("key", key, "--cleartext", host="far.invalid")
        unstarted.run(script, profile=profile)
        assert plain.seen("authorization") == [
            "Basic " + base64.b64encode(f"me:{key}".encode()).decode()
        ]


def test_a_presets_key_is_not_sent_to_another_machine_without_tls_and_the_advice_works(unstarted):
    with CorporateProxy() as proxy, Site() as plain:
        unstarted.configure(f'upstream_proxy = "http://127.0.0.1:{proxy.port}"')
        unstarted.configure("upstream_proxy_resolves = true")
        url = f"http://far.invalid:{plain.port}"
        unstarted.env |= {"ANTHROPIC_API_KEY": (key := new_key()), "ANTHROPIC_BASE_URL": url}
        script = f'curl -s -H "x-api-key: $ANTHROPIC_API_KEY" {url}/v1/models'
        assert "with --env ANTHROPIC_API_KEY" in unstarted.run(script, "--agent=claude").stderr
        assert proxy.heads == []
        unstarted.run(script, "--agent=claude", "--env", "ANTHROPIC_API_KEY")
        assert plain.seen("x-api-key") == [key] and len(proxy.heads) == 1
        # A base URL that leads to this machine is not taken to the proxy.
        near = {"ANTHROPIC_BASE_URL": url.replace("far.invalid", "origin.test")}
        unstarted.run('curl -s "$ANTHROPIC_BASE_URL/v1/models"', "--agent=claude", env=near)
        assert plain.seen("x-api-key") == [key, None] and len(proxy.heads) == 1


def test_p6_another_owner_cannot_point_a_secrets_host_at_a_listener_without_tls(trusting):
    trusting.set_secret("key", key := new_key())
    other = {"REDOUBT_KEY": trusting.new_key("below", ["owner", "operator"], [trusting.scope])}
    with Site() as plain:
        script, profile = f"curl -s {BEARER} {plain.url('hello')}", plain.grant() + SECRET
        assert "only over TLS" in trusting.run(script, profile=profile, env=other).stdout
        trusting.run(script, profile=profile)
        assert plain.seen("authorization") == [f"Bearer {key}"]


def test_a_corporate_proxys_password_is_scrubbed_from_what_quotes_it(unstarted):
    with CorporateProxy() as proxy, Site() as plain:
        unstarted.configure(f'upstream_proxy = "http://me:hunter2hunter2@127.0.0.1:{proxy.port}"')
        unstarted.configure("upstream_proxy_resolves = true")
        shown = base64.b64encode(b"me:hunter2hunter2").decode()
        script = f"curl -s -H 'Authorization: {shown}' {plain.url('echo', 'far.invalid')}"
        ran = unstarted.run(script, "--allow", f"far.invalid:{plain.port}")
        assert shown in proxy.heads[0] and shown not in ran.stdout and "****" in ran.stdout


def test_a_pasted_key_is_refused_with_the_fix_and_is_not_shown(trusting):
    key = new_key()
    for profile, fix in [
        (f'env.OPENAI_API_KEY = "{key}"', "--secret OPENAI_API_KEY@HOST"),
        (f'[env]\nDEPLOY_TOKEN = "{key[3:]}"', "--secret DEPLOY_TOKEN@HOST"),
        (f'[tool_servers.a]\ncommand = ["x"]\nenv = {{ X = "{key}" }}', "redoubt secret set"),
        (
            f'[tool_servers.a]\nurl = "https://a.test"\nheaders.Authorization = "Bearer {key}"',
            "${secret:NAME}",
        ),
        (f'[[egress]]\nhost = "a.test"\nsecret = "{key[:27]}"', "redoubt secret set"),
    ]:
        said = trusting.run("true", profile=profile, code=125).stderr
        assert fix in said and key[3:27] not in said
    assert key not in trusting.run("true", "--secret", f"{key}@a.test", code=125).stderr
    trusting.run(
        "true",
        profile="""
            env.API_KEY = "none"
            env.SSH_KEY = "/keys/0123456789abcdef01234"
            env.REV = "0123456789abcdef0123456789"
        """,
    )
    assert_kept_nowhere(trusting, key)


def test_an_agent_with_a_token_gets_placeholders_and_a_bundle_too(trusting, site):
    trusting.set_secret("key", key := new_key())
    token = issue(trusting, site.grant() + SECRET)
    curl = trusting.outside(["sh", "-c", f"curl -sS {BEARER} {site.url('hello')}"], token["env"])
    assert curl.communicate(timeout=PATIENCE) == ("hello\n", "")
    assert site.seen("authorization") == [f"Bearer {key}"] and key not in str(token)
