"""Clients start a server with few variables, which must not uncover what the others moved."""

from support.scratch import python

CLIENT = """
    import asyncio, os, mcp

    async def main():
        server = mcp.StdioServerParameters(command="chimera", args=["mcp"])
        async with mcp.stdio_client(server) as ends, mcp.ClientSession(*ends) as session:
            await session.initialize()
            result = await session.call_tool("run", {"command": "cat kube plain; touch made"})
            print(result.structured_content["stdout"], end="")

    asyncio.run(main())
"""


def test_a_moved_credential_stays_hidden_and_the_state_directory_is_the_users(scratch):
    scratch.write({"kube": "dummy", "plain": "text"})
    env = {"KUBECONFIG": f"{scratch.project}/kube", "CHIMERA_HOME": f"{scratch.root}/state"}
    assert scratch.host(python(CLIENT).replace(" -S ", " ", 1), env=env).stdout == "text"
    assert len(list(scratch.root.glob("state/workspaces/*"))) == 1
