"""Reversible escaping of markup in text that is shown to a model."""

import re


class EntityEscaper:
    """Replaces `character` by the entity `&name;` where the pattern `lookahead` follows it.

    An entity that the text already has in such a position gains an `amp;`, so `unescape_text` inverts
    `escape_text`. Entities elsewhere are left unchanged by both.
    """

    def __init__(self, character: str, name: str, lookahead: str) -> None:
        self._character, self._entity = character, f"&{name};"
        entity = f"&(?:amp;)*{re.escape(name)};"
        self._unescaped = re.compile(f"(?:{re.escape(character)}|{entity})(?={lookahead})")
        self._escaped = re.compile(f"{entity}(?={lookahead})")

    def escape_text(self, text: str) -> str:
        return self._unescaped.sub(
            lambda match: self._entity if match[0] == self._character else f"&amp;{match[0][1:]}", text
        )

    def unescape_text(self, text: str) -> str:
        return self._escaped.sub(
            lambda match: self._character if match[0] == self._entity else match[0].replace("amp;", "", 1), text
        )
