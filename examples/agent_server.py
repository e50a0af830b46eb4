"""Connect an agent to `jaxmem serve`: recall guidance before a task, and record the episode after it.

    jaxmem serve runs/quickstart
    python examples/agent_server.py http://127.0.0.1:8000 "the disk is full"

The server writes to the bank only if it has an evolver, such as a teacher set with `--set teacher.url=...`.
"""

import json
import sys
from urllib.request import Request, urlopen


def call_server(url, operation, **arguments):
    request = Request(f"{url}/{operation}", json.dumps(arguments).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)


def run_scripted_agent(task, guidance):
    """A scripted placeholder for your agent. Returns the trajectory, and its success or None if that is unknown."""
    print(f"Guidance:\n{guidance}")
    return f"{task}\n> follow the guidance", None


if __name__ == "__main__":
    url, task = sys.argv[1:]
    recalled = call_server(url, "recall", query=task, top=3)
    trajectory, success = run_scripted_agent(task, recalled["guidance"])
    recorded = call_server(url, "record", query=task, trajectory=trajectory, reads=recalled["reads"], success=success)
    print(f"Operation: {recorded['operation']}")
