"""An ordinary openai-agents program. It knows nothing of Redoubt but the MCP server's URL."""

import asyncio
import os
import urllib.request

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp


@function_tool
def fetch(url: str) -> str:
    """Fetches a web page."""
    return urllib.request.urlopen(url).read().decode()


async def main():
    set_tracing_disabled(True)
    set_default_openai_api("chat_completions")
    async with MCPServerStreamableHttp({"url": os.environ["REDOUBT_MCP_URL"]}) as git:
        # An agent is offered only granted tools, so it takes a direct call to try another.
        refused = await git.call_tool("git__git_reset", {"repo_path": os.getcwd()})
        print("reset:", refused.content[0].text, flush=True)
        agent = Agent(name="committer", model="script", tools=[fetch], mcp_servers=[git])
        async for event in Runner.run_streamed(agent, "Commit the notes.").stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                print(event.data.delta, flush=True)


asyncio.run(main())
