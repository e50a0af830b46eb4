"""Every program in examples/ runs."""

import runpy
import sys
import threading
from pathlib import Path

import pytest
import uvicorn

import jaxmem
from examples import custom_environment, custom_reward, memex_loop
from jaxmem.serve.http import create_http_app
from jaxmem.serve.launch import bind_socket
from tests.serve import doubles
from tests.shape_limits import limit_shapes

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
TOY_OVERRIDES = [
    'stages=["grpo"]',
    "model.dtype=float32",
    "grpo={steps=1, prompts=2, group=2, kl=0}",
    "rollout={max_tokens=4, lanes=4}",
    "train={row_length=512, microbatch_rows=1, remat=false}",
]


@pytest.mark.parametrize("name", ["custom_reward", "custom_environment"])
def test_example_recipe_scores_every_episode(name, toy_directory, tmp_path):
    recipe = jaxmem.load_recipe(EXAMPLES_DIRECTORY / f"{name}.toml", [f"model.source={toy_directory}", *TOY_OVERRIDES])
    with limit_shapes(device_count=1, min_length=512):
        results = jaxmem.run_recipe(recipe, tmp_path / "run")["grpo"]
    assert (results["steps"], results["unscored_episodes"]) == (1, 0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [("12", (True, True)), ("5 + 7 = 12", (True, False)), ("<think>12</think>3", (False, True))],
)
def test_custom_reward(content, expected):
    rewards = custom_reward.compute_rewards({"answer": 12}, [{"role": "assistant", "content": content}])
    assert (rewards["correct"], rewards["format"]) == expected


def test_custom_environment():
    env = custom_environment.GuessingEnv({"low": 0, "high": 9, "secret": 4})
    observations = [env.step(jaxmem.Reply({"role": "assistant", "content": guess})) for guess in "714"]
    assert [observation.messages[0]["content"] for observation in observations] == ["Lower.", "Higher.", "Correct."]
    assert (observations[-1].done, env.score()) == (True, {"success": True})


def test_memex_loop_reads_a_block_after_compression():
    block = {"db_index": "code", "db_content": "3dde"}
    calls = [
        {"name": "read_page", "arguments": {"page": 2}},
        {"name": "CompressExperience", "arguments": {"summary": "Read page 2.", "db_blocks": [block]}},
        {"name": "ReadExperience", "arguments": {"db_index": "code"}},
    ]

    def get_scripted_reply(request):
        return [calls.pop(0)] if calls else " ".join(message["content"] for message in request.messages)

    reply, metrics = memex_loop.run_episode(jaxmem.ScriptedPolicy(get_scripted_reply))
    assert ("3dde" in reply.text, "valve" in reply.text, metrics["peak_context"] > 0) == (True, False, True)


def test_agent_server_recalls_and_records(tmp_path, monkeypatch, capsys):
    with doubles.create_bank(tmp_path / "bank.sqlite") as bank, bind_socket("127.0.0.1", 0, "") as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(create_http_app(doubles.create_service(bank)), log_config=None))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        monkeypatch.setattr(sys, "argv", ["", f"http://127.0.0.1:{listener.getsockname()[1]}", "disk full"])
        try:
            runpy.run_path(str(EXAMPLES_DIRECTORY / "agent_server.py"), run_name="__main__")
        finally:
            server.should_exit = True
            thread.join()
    assert "Operation: revise" in capsys.readouterr().out
