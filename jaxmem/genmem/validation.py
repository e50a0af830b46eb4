"""Validates generated text before it is stored or used in a demonstration."""

import re

from jaxmem.memory.records import MAX_TEXT_CHARACTERS
from jaxmem.tokenization.escaping import EntityEscaper

_TAG_NAME = r"/?(?:query|trajectory|entry|answer|think|run|guidance)>"
RESERVED_TAG_PATTERN = re.compile(f"<(?={_TAG_NAME})")
# It covers the tool tags too, which Chat would otherwise escape irreversibly.
TAG_ESCAPER = EntityEscaper("<", "lt", f"{_TAG_NAME}|/?tool_(?:call|response)>")

_INVALID_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_PLACEHOLDER = re.compile(
    r"[\W_]*(?:none|null|n/a|this slot is empty|nothing (?:new|to add|to change)"
    r"|no (?:change|update|revision)s?(?: is| are)?(?: needed|necessary|required)?)?[\W_]*",
    re.IGNORECASE,
)
# A refusal opens the reply, in the first person. "I cannot log in: reset the token" is a valid entry.
_REFUSAL = re.compile(
    r"""[\W_]*(?:
      (?:i(?:'m|\ am)\ (?:\w+\ )?)?sorry(?:[,.!]|\ but\b|\ i\b|$) | i\ apologi[sz]e | (?:my\ )?apologies[,.]
    | as\ an?\ (?:ai|(?:large\ )?language\ model)\b
    | (?:[^\n]{0,120}?[,.]\ (?:but\ )?|i'm\ afraid\ )?
      i(?:\ can't|\ can\ ?not|\ won't|\ will\ not|(?:'m|\ am)\ (?:unable|not\ (?:able|allowed|going))\ to)
      \ (?:be\ able\ to\ )?
      (?:help|assist|comply|provide|fulfill?|engage|participate
        |(?:do|answer|complete|continue|create|generate|process|produce|revise|rewrite|share|support|write)
         (?:\ with)?\ (?:that|this|your|such|content|instructions|guidance))\b
    | i(?:\ can't|\ can\ ?not)[.!]?$
    | i\ (?:don't|do\ not)\ have\ (?:enough|sufficient)\ (?:information|context)\ to\ (?:write|revise)\b
    | (?:this|that|your)\ request\ (?:violates|goes\ against)\b | content\ (?:filtered|blocked)\W*$
    | i\ (?:must\ |have\ to\ )?(?:respectfully\ )?(?:decline|refuse)\b
    | i(?:'m\ not|\ am\ not|\ don't\ feel|\ do\ not\ feel)\ comfortable\b
    | (?:很|非常)?(?:抱歉|对不起|對不起)
    | (?:你好\W)?我(?:无法|無法|不能)(?:帮|幫|协助|協助|提供|回答|满足|给)
    | 申し訳(?:ありません|ございません) | 죄송(?:합니다|하지만)
    | (?:lo\ siento|(?:je\ suis\ )?désolée?|(?:es\ )?tut\ mir\ leid)[,.]
    | (?:desculpe|sinto\ muito|mi\ dispiace|извините)[,.]
    | no\ puedo\ ayudar | je\ ne\ peux\ pas\ (?:vous\ |t')aider | я\ не\ могу\ помочь
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def find_text_error(text: str) -> str | None:
    """Return why a complete reply must not be stored, or None. `text` is still escaped by TAG_ESCAPER."""
    if len(text) > MAX_TEXT_CHARACTERS:
        return f"the reply has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}"
    if not text.strip() or (len(text) < 100 and _PLACEHOLDER.fullmatch(text)):
        return "the reply is empty or a placeholder"
    if RESERVED_TAG_PATTERN.search(text):
        return "the reply contains a tag of its prompt"
    if _INVALID_CHARACTER.search(text):
        return "the reply contains a NUL character or an unpaired surrogate"
    if _REFUSAL.match(text.lstrip()[:300].replace("\u2019", "'")):
        return "the reply is a refusal"
    return None
