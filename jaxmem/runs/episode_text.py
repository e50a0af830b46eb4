"""Renders episodes as plain-text transcripts."""

import json
import re
from collections.abc import Iterable
from textwrap import indent

from jaxmem.types import Episode

# Terminal control characters, and surrogates, which UTF-8 cannot encode.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render_episodes(episodes: Iterable[Episode]) -> str:
    """Render one transcript per episode. Message text is indented, so it cannot be mistaken for a heading."""
    lines = []
    for episode_number, episode in enumerate(episodes, 1):
        outcome = f"failed: {episode.error}" if episode.error else json.dumps(dict(episode.rewards))
        lines.append(f"=== Episode {episode_number}  {outcome}  {json.dumps(dict(episode.events))}")
        for message in episode.messages:
            tool_calls = message.get("tool_calls", [])
            calls = [f"-> {json.dumps(call, ensure_ascii=False, default=str)}" for call in tool_calls]
            text = "\n".join(filter(None, [message["content"], *calls]))
            lines += [f"[{message['role']}]", indent(text, "    ")]
        lines.append("")
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], "\n".join(lines))
