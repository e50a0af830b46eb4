"""The retriever: reason once, beam-search SIDs, rerank, and rewrite the top entries into one support text."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxmem.config import RetrieverConfig, Sampling
from jaxmem.generate.beam_search import generate_ranked_sids
from jaxmem.genmem.memory_lookup import (
    LOOKUP_CALL_DELIMITERS,
    MemoryLookupEnv,
    RolePromptFormat,
    parse_reasoning,
    run_rollouts,
)
from jaxmem.memory.overlay import Overlay
from jaxmem.models.decoder import Decoder
from jaxmem.models.text_encoders import Reranker
from jaxmem.rollout.local import DEFAULT_PREFIX_GROUP_SIZE, LocalPolicy
from jaxmem.rollout.protocols import Observation, Reply, ResponseTemplate
from jaxmem.rollout.teacher_forcing import TemplateValue, encode_template
from jaxmem.sid.space import Sid
from jaxmem.sid.trie import Trie
from jaxmem.tokenization.queries import normalize_query
from jaxmem.types import Message

# Returns the SIDs for each query from the corresponding bank, best first.
SearchFn = Callable[[Sequence[str], Sequence[Overlay]], list[list[Sid]]]


class SupportText(NamedTuple):
    """The guidance that the retriever passes to the planner."""

    text: str = ""
    source_sids: tuple[Sid, ...] = ()  # The entries that the text is based on.
    is_malformed: bool = False  # The retriever's answer was truncated or malformed.
    sid_prefixes: str = ""  # SID tokens that replace the text in the planner's prompt (`evaluate.probe`).


@dataclass
class _ReasoningEnv:
    """An Env that generates only the reasoning before the lookup."""

    initial_messages: list[Message]
    response_template: ResponseTemplate
    reasoning: str = ""

    def reset(self) -> Observation:
        return Observation(self.initial_messages, form=self.response_template)

    def step(self, reply: Reply) -> Observation:
        self.reasoning = parse_reasoning(reply.text)
        return Observation(done=True)


@dataclass(frozen=True)
class GenMemRetriever:
    model: Decoder
    prompt_format: RolePromptFormat
    retriever_config: RetrieverConfig
    reranker: Reranker | None = None

    def retrieve_supports(
        self, queries: Sequence[str], banks: Sequence[Overlay], search: SearchFn | None = None
    ) -> list[SupportText]:
        """Return a support text per query. `search` replaces beam search and reranking, for ablations."""
        return self.retrieve_with_rankings(queries, banks, search)[1]

    def retrieve_with_rankings(
        self, queries: Sequence[str], banks: Sequence[Overlay], search: SearchFn | None = None
    ) -> tuple[list[list[Sid]], list[SupportText]]:
        """Return each query's SIDs, best first, and the result of `retrieve_supports`."""
        original_queries, queries = queries, list(map(normalize_query, queries))
        reasonings = self._generate_reasoning(queries)
        if search:
            rankings = search(original_queries, banks)
        else:
            candidates = self._run_beam_search(queries, reasonings, banks, self.retriever_config.beams)
            rankings = self._rerank_sids(queries, banks, candidates)
        # The writes of a GRPO group mostly leave a query's entries unchanged, so identical inputs are rewritten once.
        envs: dict[Hashable, MemoryLookupEnv] = {}
        keys = []
        for query, bank, reasoning, ranking in zip(queries, banks, reasonings, rankings, strict=True):
            sids = tuple(ranking[: self.retriever_config.keep])
            keys.append(key := (query, sids, tuple(map(bank.text, sids))))
            if sids and key not in envs:
                lookup_message = self._build_lookup_message(bank, reasoning, sids[0])
                envs[key] = MemoryLookupEnv(self.prompt_format, query, bank, sids, lookup_message)
        run_rollouts(self._greedy_policy, list(envs.values()), self.prompt_format.rollout_config)
        return rankings, [_build_support(envs[key]) if key in envs else SupportText() for key in keys]

    def generate_sids(
        self, queries: Sequence[str], banks: Sequence[Overlay], beam_width: int, depth: int | None = None
    ) -> list[list[Sid]]:
        """Return the beam search results without reranking. With `depth`, return SID prefixes of that length."""
        queries = list(map(normalize_query, queries))
        return self._run_beam_search(queries, self._generate_reasoning(queries), banks, beam_width, depth)

    @cached_property
    def _greedy_policy(self) -> LocalPolicy:
        chat, rollout_config = self.prompt_format.chat, self.prompt_format.rollout_config
        return LocalPolicy(self.model, chat, Sampling(temperature=0), rollout_config, group=DEFAULT_PREFIX_GROUP_SIZE)

    def _generate_reasoning(self, queries: Sequence[str]) -> list[list[TemplateValue]]:
        template = self.prompt_format.reasoning_template
        if not template:
            return [[] for _ in queries]
        envs = {query: _ReasoningEnv(self.prompt_format.build_initial_messages(query), template) for query in queries}
        run_rollouts(self._greedy_policy, list(envs.values()), self.prompt_format.rollout_config)
        return [[envs[query].reasoning] for query in queries]

    def _run_beam_search(
        self,
        queries: Sequence[str],
        reasonings: Sequence[list[TemplateValue]],
        banks: Sequence[Overlay],
        beam_width: int,
        depth: int | None = None,
    ) -> list[list[Sid]]:
        """Run one search per distinct set of occupied SIDs. `banks` must be overlays of the same bank."""
        chat = self.prompt_format.chat
        template = [*self.prompt_format.reasoning_template, LOOKUP_CALL_DELIMITERS[0]]
        indices_by_occupancy = defaultdict[Hashable, list[int]](list)
        for index, bank in enumerate(banks):
            indices_by_occupancy[bank.occupancy].append(index)
        rankings: list[list[Sid]] = [[] for _ in queries]
        for indices in indices_by_occupancy.values():
            bank = banks[indices[0]]
            if not len(bank):
                continue
            prompts = {}
            for index in indices:
                text = chat.render_messages(self.prompt_format.build_initial_messages(queries[index]))
                reply_tokens = encode_template(chat, bank.space, template, iter(reasonings[index]))
                prompts[queries[index]] = chat.tokenizer.encode_escaped([text])[0] + reply_tokens
            trie = Trie.from_flat_indices(bank.space.levels, bank.addresses(), depth)
            ranked = generate_ranked_sids(self.model, trie, list(prompts.values()), beam_width)
            by_query = dict(zip(prompts, ranked, strict=True))
            for index in indices:
                rankings[index] = [sid for sid, _ in by_query[queries[index]]]
        return rankings

    def _rerank_sids(
        self, queries: Sequence[str], banks: Sequence[Overlay], rankings: list[list[Sid]]
    ) -> list[list[Sid]]:
        if not self.reranker or self.retriever_config.beams == self.retriever_config.keep:
            return rankings
        pairs = [
            {sid: (query, bank.text(sid)) for sid in sids}
            for query, bank, sids in zip(queries, banks, rankings, strict=True)
        ]
        distinct_pairs = list(dict.fromkeys(pair for row in pairs for pair in row.values()))
        logits = dict(zip(distinct_pairs, self.reranker(distinct_pairs), strict=True))
        return [sorted(row, key=lambda sid: logits[row[sid]], reverse=True) for row in pairs]

    def _build_lookup_message(self, bank: Overlay, reasoning: list[TemplateValue], sid: Sid) -> Message:
        chat = self.prompt_format.chat
        tokens = encode_template(chat, bank.space, self.prompt_format.lookup_template, iter([*reasoning, sid]))
        return chat.parse_reply(chat.tokenizer.decode_escaped(tokens[:-1]))[0]


def _build_support(env: MemoryLookupEnv) -> SupportText:
    return SupportText(env.support_text, tuple(env.retrieved_sids) if env.support_text else (), env.answer is None)
