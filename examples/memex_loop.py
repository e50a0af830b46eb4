"""Use Memex inside your own agent loop, with a model behind an OpenAI-compatible server.

python examples/memex_loop.py http://127.0.0.1:8000/v1 MODEL
"""

import sys

import jaxmem

MAX_TURNS = 100
QUESTION = "Read pages 1 to 40 of the manual. Then answer: what is the code on page 2?"


def read_page(page: int):
    """Read a page of the manual."""
    return f"Page {page}: the valve's code is {page * 7919:x}."


def run_episode(policy):
    """Return the policy's last reply and Memex's metrics."""
    tool_env = jaxmem.ToolEnv([{"role": "user", "content": QUESTION}], [read_page], read_only=[read_page])
    env = jaxmem.Memex(tool_env, jaxmem.MemexSettings(threshold=1000))
    observation, messages, tools = env.reset(), [], ()
    for _ in range(MAX_TURNS):
        # After a compression, the observation replaces the whole context.
        messages = [*([] if observation.replace else messages), *observation.messages]
        tools = observation.tools or tools
        # The policy replies by conversation id, and returns an exception for a failed request.
        reply = policy.generate_replies({0: jaxmem.Request(messages, tools)})[0]
        if isinstance(reply, Exception):
            raise reply
        messages = [*messages, reply.message]
        observation = env.step(reply)
        if observation.done:
            break
    return reply, env.measures()


if __name__ == "__main__":
    url, model = sys.argv[1:]
    reply, metrics = run_episode(jaxmem.RemotePolicy(jaxmem.Remote(url=url, model=model)))
    print(f"{reply.spoken}\nPeak context: {metrics['peak_context']} tokens")
