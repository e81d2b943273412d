"""The console, in headless Chromium. With SCREENSHOTS set to a folder, each page is saved there."""

import json
import os
import urllib.error
import urllib.request

import pytest
from harness import PATIENCE, marker, wait_for
from playwright.sync_api import expect, sync_playwright
from releases import SHADOWED, Bot
from test_approvals import HELD, PATIENT
from test_files_record import EDITS, FILES
from test_gateway import Agent, server
from test_monitor import alerts, arm
from workspaces import REPOSITORY, Project

expect.set_options(timeout=2000 * PATIENCE)
PAGES = ["", "crossings", "waiting", "rollouts", "ledger", "layers", "simulator"]


@pytest.fixture(scope="module")
def browser():
    # Every name fails, so that the browser reaches only the tests' own loopback servers.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path="/usr/bin/chromium", args=offline)


def serve(user):
    return json.loads(user.start("--json", "console", "--no-open").stdout.readline())["url"]


@pytest.fixture
def console(browser):
    """Opens one for a person. No page may throw an error."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 800}), []
    context.set_default_timeout(1000 * PATIENCE)

    def open_for(user):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(serve(user))
        expect(page.get_by_text("Emergency stop")).to_be_visible()
        return page

    yield open_for
    context.close()
    assert errors == []


def visit(page, name):
    page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()


def keep(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def call(agent, **arguments):
    params = {"name": "mock__echo", "arguments": arguments}
    agent.send({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})


def test_a_held_call_is_approved_by_keyboard_and_found_in_the_runs_timeline(redoubt, console):
    agent, page = Agent(redoubt, f"{PATIENT}limits.tool_calls = 4\n{HELD}"), console(redoubt)
    call(agent, amount=2**53 + 1, note="<img src=x onerror=alert(1)>\u202e")
    visit(page, "Waiting")
    held = page.get_by_role("article").filter(has_text=agent.run)
    expect(held.locator("pre")).to_contain_text("9007199254740993")
    expect(held.locator("pre")).to_contain_text("<img src=x onerror=alert(1)>\\u{202e}")
    assert page.locator("main img").count() == 0 and agent.reached() == []
    keep(page, "waiting")
    held.get_by_role("textbox").focus()
    page.keyboard.type("looks right")
    page.keyboard.press("Tab")
    wait_for(lambda: agent.reached() or page.keyboard.press("Enter"), "the call to be made")
    assert len(agent.reached()) == 1 and redoubt.approvals()[0]["note"] == "looks right"

    page.goto(page.url.replace("waiting", f"run/{agent.run}"))
    made = page.get_by_role("row").filter(has_text="approved by").filter(has_text="mock__echo")
    made.filter(has_text="allow").first.get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text("completed")
    keep(page, "record")
    page.keyboard.press("Escape")
    keep(page, "timeline")
    page.get_by_role("link", name="budgets").click()
    expect(page.locator(".gauge")).to_contain_text("1 spent, 0 held, of 4")
    keep(page, "budgets")
    page.get_by_role("link", name="witness").click()
    page.get_by_text("access", exact=True).click()
    expect(page.locator("details[open]")).to_contain_text(str(redoubt.work))
    keep(page, "witness")


def test_a_runs_files_are_drawn_with_their_digests_on_its_page_and_in_its_record(redoubt, console):
    def expect_files(place):
        for path, (change, before, after, held) in FILES.items():
            row = place.locator(f'tr:has(> td:first-child > span:text-is("{path}"))')
            digests = [f"{it[:12]}…" if it else "none" for it in (before, after)]
            said = f"{change} held back" if held else change
            expect(row.get_by_role("cell")).to_have_text([path, said, *digests])

    run, page = Project(redoubt).seed(REPOSITORY).run(EDITS).run, console(redoubt)
    visit(page, "Waiting")
    page.goto(page.url.replace("waiting", f"run/{run}"))
    page.get_by_role("row").filter(has_text="1 held back").get_by_role("button").click()
    expect_files(page.get_by_role("dialog"))
    page.keyboard.press("Escape")
    page.get_by_role("link", name="files").click()
    expect_files(page.locator("main"))
    keep(page, "files")


def test_an_alert_is_reviewed_from_its_queue(redoubt, console):
    arm(redoubt, 'on = "loop"\ncount = 2\naction = "review"')
    agent, page = Agent(redoubt, server("mock")), console(redoubt)
    for _ in range(2):
        agent.call("mock__echo")
    assert alerts(redoubt, 1)[0]["state"] == "pending"
    visit(page, "Waiting")
    alert = page.get_by_role("article").filter(has_text=agent.run)
    alert.get_by_role("button", name="Mark as reviewed").focus()
    wait_for(lambda: alerts(redoubt, 1)[0]["state"] == "reviewed" or page.keyboard.press("Enter"))
    expect(alert).to_have_count(0)


def test_an_agents_html_reaches_neither_the_page_nor_the_network(redoubt, console, origin):
    out = f"http://127.0.0.1:{origin.port}/hello"
    html = f"""<h1>A report</h1><img src="{out}?image"><link rel="stylesheet" href="{out}?style">
        <a href="{out}?link">more</a><iframe src="{out}?frame"></iframe>
        <script>parent.document.title = "taken"; fetch("{out}?script")</script>"""
    agent, page = Agent(redoubt, PATIENT + HELD), console(redoubt)
    call(agent, page=html)
    visit(page, "Waiting")
    page.get_by_role("article").filter(has_text=agent.run).get_by_text("Preview its HTML").click()
    expect(page.frame_locator("iframe.preview").get_by_role("heading")).to_have_text("A report")
    frame = page.frames[1]
    frame.wait_for_load_state("load")
    frame.get_by_text("more").click()
    assert frame.evaluate("origin") == "null" and page.title() != "taken" and origin.requests == []
    reach = "fetch('/api/status', {method: 'POST', mode: 'no-cors'}).then(() => true, () => false)"
    assert not frame.evaluate(f"() => {reach}") and page.evaluate(f"() => {reach}")

    control = page.context.new_page()
    control.goto(out + "?page")
    control.evaluate(
        "html => document.body.append(Object.assign(document.createElement('iframe'), "
        "{srcdoc: html}))",
        html,
    )
    expect(control).to_have_title("taken")
    wait_for(lambda: {"/hello?image", "/hello?script"} <= {it[0] for it in origin.requests})


def test_a_link_works_once_and_no_other_site_can_decide_anything(redoubt, browser):
    agent, link = Agent(redoubt, PATIENT + HELD), serve(redoubt)
    call(agent)
    base, _, secret = link.partition("#sign-in=")

    def post(path, body, **headers):
        try:
            answer = urllib.request.urlopen(
                urllib.request.Request(base + path, body.encode(), headers)
            )
        except urllib.error.HTTPError as refusal:
            answer = refusal
        assert (
            "access-control-allow-origin" not in answer.headers
            and "set-cookie" not in answer.headers
        )
        return answer.status, answer.read().decode()

    assert post("sign-in", "guess")[0] == 401
    session = {"redoubt-session": post("sign-in", secret)[1]}
    with browser.new_page() as late:
        late.goto(link)
        expect(late.get_by_role("alert").first).to_contain_text("not signed in")
    decision = json.dumps({"of": redoubt.pending()["id"]})
    assert post("api/approve", decision, origin="http://elsewhere.test")[0] == 401
    for name, terms in [
        ("emergency_freeze", {}),
        ("log", {"follow": "1"}),
        ("verify", {"bundle": "/"}),
    ]:
        assert post(f"api/{name}", json.dumps(terms), **session)[0] == 400
    assert json.loads(post("api/approve", '{"of": "--help"}', **session)[1])["code"] == 1
    assert agent.reached() == []
    post("api/approve", decision, **session)
    wait_for(agent.reached)


def test_each_layer_shows_its_real_probes_being_caught(redoubt, console):
    page = console(redoubt)
    visit(page, "Layers")
    page.get_by_label("Scope").fill(redoubt.scope)
    page.get_by_role("button", name="Run the probes").click()
    expect(page.locator(".attempts")).to_have_count(6)
    assert (
        page.get_by_text("caught", exact=True).count() == page.locator(".attempts li").count() == 17
    )
    assert page.get_by_text("control got through").count() == 16
    keep(page, "layers")


def test_the_pages_say_what_is_empty_running_frozen_and_wrong(own, console, origin):
    page = console(own)
    expect(page.get_by_text("Nothing is running")).to_be_visible()
    own.scope = "acme/payments/refunds"
    bot = Bot(own)
    bot.name = "refund-bot"
    bot.roll_out("1.3").open().roll_out("1.4", plan=SHADOWED).ask()
    own.run(
        ["curl", "-s", origin.url("hello"), origin.url("", "paste.test")], profile=origin.grant()
    )
    agent = Agent(own, PATIENT + server("mock", ["echo"], terms="approval = true"))
    agent.call("mock__secret")
    call(agent, order=4711)
    own.detach(["sleep", marker()], scope="acme/research", profile='risk = "low"')
    order = own.json("emergency_freeze", "acme/research", "--reason=odd downloads")["id"]
    expect(page.get_by_text(f"redoubt thaw {order}")).to_be_visible()
    expect(page.locator(".tile strong")).to_have_text(["3", "1", "1", "Armed"])
    expect(page.get_by_text("paste.test")).to_be_visible()
    page.get_by_label("Scope or run").fill("acme/payments")
    expect(page.get_by_text("redoubt emergency_freeze acme/payments")).to_be_visible()
    keep(page, "light")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Light or dark").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    keep(page, "dark")

    visit(page, "Crossings")
    page.get_by_label("Kind").select_option("egress")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Search this page").fill("PASTE")
    expect(page.locator("tbody tr")).to_have_count(1)
    visit(page, "Rollouts")
    expect(page.get_by_text("1.4 is at step 1 of 2")).to_be_visible()
    keep(page, "rollouts")
    visit(page, "Ledger")
    expect(page.get_by_text("all intact")).to_be_visible()
    keep(page, "ledger")
    own.tamper("UPDATE ledger.records SET actor = actor || '!' WHERE index = 2")
    page.get_by_role("button", name="Verify again").click()
    expect(page.get_by_role("alert")).to_contain_text("Tampered with, from record 2")
    own.tamper("UPDATE ledger.records SET actor = rtrim(actor, '!') WHERE index = 2")

    page.set_viewport_size({"width": 375, "height": 700})
    for name in PAGES:
        page.goto(f"{page.url.partition('#')[0]}#/{name}")
        expect(page.locator(f"header a[aria-current][href='#/{name}']")).to_have_count(1)
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 375, name
        keep(page, f"phone-{name}")
    visit(page, "Overview")
    own.kill("freeze")
    expect(page.get_by_text("Not armed")).to_be_visible()
    own.end_children()
    expect(page.get_by_role("alert").first).to_contain_text("nothing here is current")


def test_the_simulators_page_shows_what_the_command_computes(redoubt, console):
    page = console(redoubt)
    page.emulate_media(reduced_motion="reduce")
    visit(page, "Simulator")

    def shows(*flags):
        escaped = redoubt.json("sim", "--episodes=2000", *flags)["escaped"]
        expect(page.locator(".tile.bad strong")).to_have_text(f"{escaped:,}")

    shows("--rule=tti")
    page.get_by_role("slider", name="Latency").press("ArrowRight")
    shows("--rule=tti", "--latency=310ms")
    expect(page.locator(".strip")).to_contain_text("0.43")
    page.get_by_role("combobox").select_option("margin")
    shows("--rule=margin", "--latency=310ms")

    disc = page.locator(".disc")
    views = [disc.get_attribute("viewBox")]
    for key in ("+", "ArrowLeft"):
        disc.press(key)
        views.append(disc.get_attribute("viewBox"))
    page.get_by_role("button", name="Whole disc").click()
    assert len(set(views)) == 3 and disc.get_attribute("viewBox") == views[0]
    page.get_by_role("button", name="Play").click()
    expect(disc.locator(".past .trail")).not_to_have_count(6)
    expect(page.get_by_text("no claim of compliance")).to_be_visible()
    keep(page, "simulator-playing")
