import tarfile
from collections import Counter

import pytest

from benchmarks.alfworld_plans import replay_expert_plans
from jaxmem.errors import InputError
from tests import snippets
from tests.envs.episode_helpers import get_text, make_suite, run_replies, send_text


@pytest.fixture(scope="module")
def suite():
    return make_suite("alfworld", workers=1, max_steps=6)


@pytest.fixture(scope="module")
def sample_rows(suite, public_data):
    return suite.rows("train", str(public_data / "alfworld/sample"))


def test_directory_and_archive_give_same_rows(suite, sample_rows, public_data, tmp_path):
    with tarfile.open(tmp_path / "games.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(public_data / "alfworld/sample", "elsewhere/deeper")
    assert make_suite("alfworld").rows("test", str(tmp_path / "games.tar.gz")) == sample_rows
    one_game = public_data / "alfworld/sample" / sample_rows[0]["identity"]
    assert suite.rows("test", str(one_game)) == sample_rows[:1]
    assert suite.rows("dev", "") == []


def test_rows_match_published_dataset(public_data):
    suite = make_suite("alfworld")
    unseen = suite.rows("test", str(public_data / "alfworld/valid_unseen.tar.xz"))
    assert sorted(Counter(row["kind"] for row in unseen).values()) == [17, 18, 21, 23, 24, 31]
    name = "pick_clean_then_place_in_recep-Bowl-None-Cabinet-10/trial_T20190909_061130_844814"
    assert name in {row["identity"] for row in unseen}


def test_plans_win_games_on_shared_worker(suite, sample_rows):
    episodes = replay_expert_plans(suite, sample_rows[2:4])
    assert [episode.rewards for episode in episodes] == [{"success": 1}] * 2
    assert episodes[0].messages[-1]["content"].endswith("The task is complete.")


def test_docs_snippet_returns_plan(public_data):
    swaps = [
        ("json_2.1.1/valid_unseen", str(public_data / "alfworld" / "sample")),
        ("env.plan()", "plan = env.plan()"),
    ]
    namespace = snippets.run_snippet(snippets.DOCS / "reference/environments.md", replacements=swaps)
    namespace["env"].close()
    assert namespace["plan"][0].startswith("go to ")


def test_manual_episode_and_engine_reuse(suite, sample_rows):
    row, env = sample_rows[2], suite.env(sample_rows[2])
    commands = ("fly away", "> Go to armchair 1.\nThen I will look.", "take book 1 from armchair 1")
    observations = run_replies(env, *commands)
    assert get_text(observations[0]).startswith("You are in the middle of a room.")
    assert f"Your task is to: {row['prompt']}\nCommands: go to armchair 1, " in get_text(observations[0])
    assert get_text(observations[1]).startswith("Nothing happens.\nCommands: ")
    assert env.plan() == ["go to sofa 1", "put book 1 in/on sofa 1"]
    assert not send_text(env, "go to sofa 1").done
    assert (env.verdict(), env.score()) == (False, {"success": 0})
    assert send_text(env, "move book 1 to sofa 1").done
    assert (env.verdict(), env.score()) == (True, {"success": 1})
    env.close()

    second_env = suite.env(row)  # Reuses the engine of the finished game.
    second_observations = run_replies(second_env, *commands, "look", "look", "look")
    assert second_observations[:4] == observations
    assert [observation.done for observation in second_observations] == [False] * 6 + [True]
    assert second_env.verdict() is False


@pytest.mark.parametrize("hardened", [False, True])
def test_changed_is_true_only_on_state_change(public_data, hardened):
    suite = make_suite("alfworld", workers=1, hardened=hardened)
    env = suite.env(suite.rows("train", str(public_data / "alfworld/sample"))[2])
    env.reset()
    go_command, take_command, carry_command, put_command = env.plan()
    book, armchair = take_command.removeprefix("take ").split(" from ")
    noop_commands = ["look", "look", "inventory", "fly away", "", put_command, f"<think>{go_command}"]
    assert not any(send_text(env, command).changed for command in noop_commands)
    assert send_text(env, f"<think>\nlook\n</think>\n\n{go_command}").changed
    assert not send_text(env, go_command).changed
    assert send_text(env, take_command).changed
    for name in (book, armchair):
        examined = send_text(env, f"examine {name}")
        assert name in get_text(examined).partition("\n")[0] and not examined.changed
    alternate_syntax = put_command.upper().replace("PUT ", "Move ").replace(" IN/ON ", " to ")
    assert all(send_text(env, command).changed for command in (carry_command, f"{alternate_syntax}."))
    assert env.verdict()


def test_invalid_paths_raise_input_error(suite, tmp_path):
    with pytest.raises(InputError, match="contains no solvable game"):
        suite.rows("test", str(tmp_path))
    with pytest.raises(InputError, match="absent does not exist"):
        suite.rows("test", str(tmp_path / "absent"))
    (tmp_path / "game.tw-pddl").write_text("{}")
    with pytest.raises(InputError, match=r"game\.tw-pddl is not an ALFWorld game"):
        suite.rows("test", str(tmp_path))
    with pytest.raises(InputError, match="neither a directory of games nor a complete tar archive"):
        suite.rows("test", str(tmp_path / "game.tw-pddl"))
