"""What leaves the database: erased content, and the files of releases that will not run again."""

import secrets

from harness import wait_for
from releases import Bot
from test_approvals import AT_ONCE, HELD
from test_gateway import Agent
from test_token import curl, issue


def tables_with(user, text):
    listed = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname !~ '^(pg_|inf)'"
    found = f"strpos(it::text, '{text}') > 0 OR strpos(it::text, '{text.encode().hex()}') > 0"
    return [
        table
        for table in user.sql(listed).stdout.split()
        if user.sql(f"SELECT 1 FROM {table} it WHERE {found} LIMIT 1").stdout
    ]


def test_c16_an_erasure_leaves_no_copy_in_any_table(own, origin):
    argument, in_a_run, in_a_token, of_another = (secrets.token_hex(8) for _ in range(4))
    agent = Agent(own, f'env.PATIENT = "{in_a_run}"\n' + AT_ONCE + HELD)
    agent.call("mock__echo", name=argument)
    own("approvals", "approve", own.pending()["id"])
    agent.call("mock__echo", name=argument)
    agent.call("mock__echo", name=argument, again=True)
    agent.finish()
    token = issue(own, origin.grant() + f'\n[[egress]]\nhost = "p{in_a_token}.test"')
    assert curl(own, token, origin.url("hello")).communicate()[0] == "hello\n"
    own("token", "revoke", token["id"])
    scope, own.scope = own.scope, "another"
    Agent(own, AT_ONCE + HELD).call("mock__echo", name=of_another)
    assert all(tables_with(own, it) for it in (argument, in_a_run, in_a_token))

    own("audit", "erase", "--scope", scope, "--reason", "asked for")
    assert tables_with(own, argument) == tables_with(own, in_a_run) == []
    wait_for(lambda: tables_with(own, in_a_token) == [])
    journals = list(own.home.glob("state/*/*.journal"))
    wait_for(lambda: not [it for it in journals if argument in it.read_text()])
    assert own.pending()["args"] == {"name": of_another}


def test_c13_the_files_of_a_release_that_was_rolled_back_go_and_its_proof_stays(unstarted):
    user, (kept, dropped) = unstarted, (secrets.token_hex(8) for _ in range(2))
    user.configure('retain_packages = "2s"')
    user("up")
    bot = Bot(user).roll_out(1, f"# {kept}").roll_out(2, f"# {dropped}")
    assert tables_with(user, dropped) == ["release.pieces"]
    user("release", "rollback", bot.name)
    wait_for(lambda: tables_with(user, dropped) == [])
    assert tables_with(user, kept) == ["release.pieces"] and bot.task().stdout == "1\n"
    assert bot.row(2)["stage"] == "rolled_back"
    wait_for(lambda: user.log(scope="/", kind="prune"))
    user("audit", "verify")
